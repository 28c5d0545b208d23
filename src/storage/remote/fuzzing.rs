//! Any text as a file of AWS profiles, and as the ACL of an object.

use super::{acl, profile};

pub(crate) fn fuzz(data: &[u8]) {
    let text = String::from_utf8_lossy(data);
    profile::read_section(&text, "lab");
    acl::parse(&text);
}
