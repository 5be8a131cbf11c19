//! Why a value cannot be written or read, and where in it. The path is gathered as the walk unwinds, so a good value pays nothing.

use std::fmt::{self, Display};

use serde::de::{Expected, Unexpected};

use crate::error::printable;

const LONGEST_SHOWN_KEY: usize = 64;
/// serde quotes the string that it did not expect, however long.
const LONGEST_REASON: usize = 512;

pub type Result<T> = std::result::Result<T, Refusal>;

/// Boxed, so that a `Result` stays as small as what it holds.
#[derive(Debug)]
pub struct Refusal(Box<(String, String)>);

impl Refusal {
    #[cold]
    pub fn new(why: impl Display) -> Self {
        Self(Box::new((String::new(), why.to_string())))
    }

    fn within(mut self, step: &str) -> Self {
        self.0.0.insert_str(0, step);
        self
    }

    #[cold]
    pub fn at_index(self, index: impl Display) -> Self {
        self.within(&format!("[{index}]"))
    }

    #[cold]
    pub fn at_key(self, key: &str) -> Self {
        let is_word = key.starts_with(|first: char| !first.is_ascii_digit())
            && key.len() <= LONGEST_SHOWN_KEY
            && key.chars().all(|character| character.is_ascii_alphanumeric() || character == '_');
        if is_word {
            self.within(&format!(".{key}"))
        } else {
            self.at_index(format!("{:?}", cut(key, LONGEST_SHOWN_KEY)))
        }
    }

    /// For a map's entry that has no key to show. `side` is "keys" or "values".
    #[cold]
    pub fn at_entry(self, side: &str, index: usize) -> Self {
        self.within(&format!(".{side}()[{index}]"))
    }
}

fn cut(text: &str, longest: usize) -> String {
    match text.char_indices().nth(longest) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text.into(),
    }
}

impl Display for Refusal {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (path, why) = &*self.0;
        write!(out, "value{path}: {}", printable(&cut(why, LONGEST_REASON)))
    }
}

impl std::error::Error for Refusal {}

impl serde::ser::Error for Refusal {
    fn custom<T: Display>(why: T) -> Self {
        Self::new(why)
    }
}

impl serde::de::Error for Refusal {
    /// serde's own words for these would mean little to someone who wrote the value in JavaScript.
    fn invalid_type(found: Unexpected<'_>, expected: &dyn Expected) -> Self {
        let found: &dyn Display = match &found {
            Unexpected::Unit => &"null or undefined",
            Unexpected::Bytes(_) => &"bytes (which a `weftnet::value::Array<u8>` takes)",
            Unexpected::NewtypeStruct => &"Date or typed array (which a `weftnet::value::Timestamp` or `Array` takes)",
            other => other,
        };
        Self::new(format!("invalid type: {found}, expected {expected}"))
    }

    fn custom<T: Display>(why: T) -> Self {
        Self::new(why)
    }
}
