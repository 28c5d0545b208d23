//! Sizes, times and modes as people type them.

use std::time::Duration;

/// `128M`, `1.5G`, `64MiB` or plain bytes. All are binary.
pub(super) fn parse_size(text: &str) -> Result<u64, String> {
    let lower = text.trim().to_ascii_lowercase();
    let (number, suffix) = lower.split_at(lower.find(char::is_alphabetic).unwrap_or(lower.len()));
    let prefix = suffix
        .strip_suffix("ib")
        .or(suffix.strip_suffix('b'))
        .unwrap_or(suffix);
    let power = ["", "k", "m", "g", "t", "p"]
        .iter()
        .position(|known| *known == prefix);
    if let Some(power) = power
        && let Ok(number) = number.trim().parse::<f64>()
    {
        let bytes = number * 1024f64.powi(power as i32);
        if (1.0..=2f64.powi(60)).contains(&bytes) {
            return Ok(bytes as u64);
        }
    }
    Err("give a size above zero, such as 512M or 2G".into())
}

/// `2`, `0.5` or `30s`.
pub(super) fn parse_seconds(text: &str) -> Result<Duration, String> {
    match text.trim_end_matches('s').parse() {
        Ok(seconds @ 0.0..=1e9) => Ok(Duration::from_secs_f64(seconds)),
        _ => Err("give seconds, such as 0.5 or 60".into()),
    }
}

pub(super) fn parse_umask(text: &str) -> Result<u16, String> {
    match u16::from_str_radix(text, 8) {
        Ok(mask @ ..=0o777) => Ok(mask),
        _ => Err("give three octal digits, such as 022 or 077".into()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_binary() {
        let sizes = ["4096", "128M", "1.5g", "64 MiB", "2GB"].map(|text| parse_size(text).unwrap());
        assert_eq!(sizes, [4096, 128 << 20, 3 << 29, 64 << 20, 2 << 30]);
        for wrong in ["", "0", "-1M", "12X", "M", "1e99", "nan", "9999P", "1é"] {
            assert!(parse_size(wrong).is_err(), "{wrong}");
        }
    }
}
