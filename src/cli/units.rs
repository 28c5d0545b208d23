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
    let bytes = number
        .trim()
        .parse::<f64>()
        .ok()
        .zip(power)
        .map(|(number, power)| number * 1024f64.powi(power as i32));
    let bytes = bytes.filter(|bytes| (1.0..=2f64.powi(60)).contains(bytes));
    bytes
        .map(|bytes| bytes as u64)
        .ok_or_else(|| "give a size above zero, such as 512M or 2G".into())
}

/// `2`, `0.5` or `30s`.
pub(super) fn parse_seconds(text: &str) -> Result<Duration, String> {
    let seconds = text
        .trim_end_matches('s')
        .parse()
        .ok()
        .filter(|seconds: &f64| *seconds <= 1e9);
    seconds
        .and_then(|seconds| Duration::try_from_secs_f64(seconds).ok())
        .ok_or_else(|| "give seconds, such as 0.5 or 60".into())
}

pub(super) fn parse_umask(text: &str) -> Result<u16, String> {
    let mask = u16::from_str_radix(text, 8)
        .ok()
        .filter(|mask| *mask <= 0o777);
    mask.ok_or_else(|| "give three octal digits, such as 022 or 077".into())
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
