//! How a store asks for its channels to be shown.

/// One channel of an image. A store may state any part of it.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Channel {
    /// As the store spells it, so it may hold any character.
    pub(crate) name: Option<String>,
    /// Red, green and blue.
    pub(crate) color: Option<[u8; 3]>,
    /// The values that are shown as black and at full brightness. Both are finite.
    pub(crate) range: Option<[f64; 2]>,
}
