//! Newtypes for names and ids, so that the compiler rejects mixing them up.

use std::fmt::{self, Write};
use std::str::FromStr;

use ring::digest;
use ring::rand::{SecureRandom, SystemRandom};
use serde::{Deserialize, Serialize};

use crate::limits::{MAX_DESCRIPTION_BYTES, MAX_NAME_BYTES, MAX_RANKS, MAX_TEXT_BYTES};

/// An error from parsing a value from text. The message describes the expected format.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct ParseError(pub String);

macro_rules! define_id {
    ($(#[$doc:meta])* $name:ident($inner:ty), $format:literal) => {
        $(#[$doc])*
        #[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        pub struct $name(pub $inner);

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(f, $format, self.0)
            }
        }
    };
}

define_id! {
    /// A member's rank in its job's current epoch. Ranks within a group are plain `usize` values.
    Rank(u32), "{}"
}
define_id! {
    /// An epoch's display number. It is 1 for a job's initial membership and increases with each change.
    Epoch(u64), "{}"
}
define_id! {
    /// The unique id of an epoch. Links and messages are bound to it because an [`Epoch`] number can be
    /// reused. Ids increase in the order of allocation.
    EpochId(u128), "{:032x}"
}
define_id! {
    /// Identifies one run of a job. Unlike the job name, it is never reused.
    JobId(u128), "{:032x}"
}
define_id! {
    /// Identifies a worker from its join until it leaves or is evicted.
    MemberId(u64), "{:016x}"
}
define_id! {
    /// Identifies a shared-memory domain: processes with the same kernel, network namespace and user.
    HostId(u64), "{:016x}"
}
define_id! {
    /// Identifies one group in one epoch.
    GroupId(u128), "{:032x}"
}

impl Rank {
    /// The rank as an index into a list of members.
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// Returns `N` bytes from the operating system's secure random number generator.
pub fn generate_random_bytes<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    SystemRandom::new().fill(&mut bytes).expect("the kernel provides random bytes");
    bytes
}

/// Returns a 128-bit hash of `parts` that is identical in every process and build.
pub fn compute_fingerprint(parts: &[&[u8]]) -> u128 {
    let mut hash = digest::Context::new(&digest::SHA256);
    for part in parts {
        hash.update(&(part.len() as u64).to_le_bytes());
        hash.update(part);
    }
    u128::from_le_bytes(*hash.finish().as_ref().first_chunk().expect("SHA-256 has 32 bytes"))
}

/// Untrusted text from a user or a peer. `Display` escapes its control characters, and deserializing
/// truncates it to [`MAX_TEXT_BYTES`].
#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
pub struct Text(pub String);

impl<'de> Deserialize<'de> for Text {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Ok(Self::truncate_text(&String::deserialize(deserializer)?, MAX_TEXT_BYTES))
    }
}

impl Text {
    /// Returns `description`, truncated to [`MAX_DESCRIPTION_BYTES`] and then ending in an ellipsis.
    pub fn from_description(description: &str) -> Self {
        Self::truncate_text(description, MAX_DESCRIPTION_BYTES)
    }

    fn truncate_text(text: &str, max_bytes: usize) -> Self {
        if text.len() <= max_bytes {
            return Self(text.into());
        }
        Self(format!("{}...", &text[..text.floor_char_boundary(max_bytes - 3)]))
    }
}

impl fmt::Display for Text {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.chars().try_for_each(|c| {
            if c.is_control() { write!(f, "{}", c.escape_default()) } else { f.write_char(c) }
        })
    }
}

/// The name that identifies a job at a coordinator. Workers with the same name join the same job.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct JobName(Text);

impl JobName {
    /// Returns the name without escaping.
    pub fn as_str(&self) -> &str {
        &self.0.0
    }
}

impl Default for JobName {
    fn default() -> Self {
        Self(Text("default".into()))
    }
}

impl FromStr for JobName {
    type Err = ParseError;

    fn from_str(name: &str) -> Result<Self, ParseError> {
        if name.is_empty() || name.len() > MAX_NAME_BYTES {
            return Err(ParseError(format!(
                "a job name must have 1 to {MAX_NAME_BYTES} bytes, got {}",
                name.len()
            )));
        }
        Ok(Self(Text(name.into())))
    }
}

impl fmt::Display for JobName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// The number of ranks in a job.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum WorldSize {
    /// `N`: the job fails when it loses a rank.
    Fixed(u32),
    /// `MIN:MAX`: the job continues after losing a rank and admits new ranks.
    Elastic {
        /// The minimum rank count. With fewer ranks the job waits for joiners.
        min: u32,
        /// The maximum rank count. Additional joiners wait.
        max: u32,
    },
}

impl WorldSize {
    /// Returns the minimum rank count.
    pub fn min(self) -> usize {
        let (Self::Fixed(min) | Self::Elastic { min, .. }) = self;
        min as usize
    }

    /// Returns the maximum rank count.
    pub fn max(self) -> usize {
        let (Self::Fixed(max) | Self::Elastic { max, .. }) = self;
        max as usize
    }

    /// Whether the job continues after losing a rank.
    pub fn is_elastic(self) -> bool {
        matches!(self, Self::Elastic { .. })
    }

    /// Whether `1 <= min <= max <= 65536`.
    pub fn is_valid(self) -> bool {
        1 <= self.min() && self.min() <= self.max() && self.max() <= MAX_RANKS as usize
    }
}

impl FromStr for WorldSize {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let parse_count = |text: &str| text.trim().parse().ok();
        let size = match text.split_once(':') {
            None => parse_count(text).map(Self::Fixed),
            Some((min, max)) => {
                parse_count(min).zip(parse_count(max)).map(|(min, max)| Self::Elastic { min, max })
            }
        };
        size.filter(|size| size.is_valid()).ok_or_else(|| {
            ParseError(format!("expected a number of ranks from 1 to {MAX_RANKS}, or MIN:MAX such as 2:8"))
        })
    }
}

impl fmt::Display for WorldSize {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Fixed(size) => write!(f, "{size}"),
            Self::Elastic { min, max } => write!(f, "{min}:{max}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn world_size_parses_valid_text_and_rejects_invalid_text() {
        assert_eq!("4".parse(), Ok(WorldSize::Fixed(4)));
        assert_eq!("2 : 8".parse(), Ok(WorldSize::Elastic { min: 2, max: 8 }));
        for invalid_input in ["0", "-1", "4:2", "0:2", "2:", "four", "99999999"] {
            assert!(invalid_input.parse::<WorldSize>().is_err(), "{invalid_input}");
        }
    }

    #[test]
    fn text_display_escapes_control_characters() {
        assert_eq!(Text("a\n\x1b[2Jé".into()).to_string(), "a\\n\\u{1b}[2Jé");
    }
}
