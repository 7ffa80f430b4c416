//! The application state that is sent to joining ranks, and its serde implementation.

use bincode::error::DecodeError;
use ringleader_core::error::{Error, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::type_digest::compute_type_digest;

/// Precedes the type digest at the end of a serialized state.
const DIGEST_MARKER: &[u8; 8] = b"RLDIGEST";

/// The application state that a joining rank needs, such as weights and a step number. It is implemented
/// for every type that implements serde's `Serialize` and `DeserializeOwned`, and loading then fails unless
/// the element types, field names and array lengths are those that were saved.
pub trait State {
    /// Serializes the state.
    fn save(&self) -> Result<Vec<u8>>;

    /// Replaces the state by deserializing `bytes`, which is the complete output of [`save`](Self::save).
    fn load(&mut self, bytes: Vec<u8>) -> Result<()>;
}

impl<T: Serialize + DeserializeOwned> State for T {
    fn save(&self) -> Result<Vec<u8>> {
        let mut bytes =
            bincode::serde::encode_to_vec(self, bincode::config::legacy()).map_err(make_save_error)?;
        bytes.extend(
            [*DIGEST_MARKER, compute_type_digest(self).map_err(make_save_error)?.to_le_bytes()]
                .as_flattened(),
        );
        Ok(bytes)
    }

    fn load(&mut self, bytes: Vec<u8>) -> Result<()> {
        // Bytes that a program has serialized itself, or has stored as a checkpoint, may have no digest.
        let (payload, saved_digest) = bytes
            .split_last_chunk()
            .and_then(|(prefix, digest)| {
                Some((prefix.strip_suffix(DIGEST_MARKER)?, Some(u64::from_le_bytes(*digest))))
            })
            .unwrap_or((&bytes, None));
        let cause = match decode_state::<T>(payload) {
            Err(DecodeError::LimitExceeded) => "an encoded length exceeds its size".into(),
            Err(cause) => cause.to_string(),
            Ok((_, read_count)) if read_count != payload.len() => format!("that type has {read_count} bytes"),
            Ok((state, _)) if saved_digest.is_none_or(|digest| compute_type_digest(&state) == Ok(digest)) => {
                *self = state;
                return Ok(());
            }
            Ok(_) => "its element types, field names or array lengths differ".into(),
        };
        Err(Error::Argument(format!(
            "cannot deserialize the job's state ({} bytes) as this rank's type `{}`: {cause}",
            payload.len(),
            std::any::type_name::<T>()
        )))
    }
}

fn make_save_error(cause: impl std::fmt::Display) -> Error {
    Error::Argument(format!("cannot serialize `state`: {cause}"))
}

/// bincode allocates a string's declared length before reading it, unless that exceeds a limit. The limit is a
/// constant, so this selects the least of several that is not below the size of `bytes`.
fn decode_state<T: DeserializeOwned>(bytes: &[u8]) -> Result<(T, usize), DecodeError> {
    fn decode_within<T: DeserializeOwned, const LIMIT: usize>(
        bytes: &[u8],
    ) -> Result<(T, usize), DecodeError> {
        bincode::serde::decode_from_slice(bytes, bincode::config::legacy().with_limit::<LIMIT>())
    }
    match bytes.len().max(1).ilog2() {
        ..24 => decode_within::<T, { 1 << 24 }>(bytes),
        24..28 => decode_within::<T, { 1 << 28 }>(bytes),
        28..32 => decode_within::<T, { 1 << 32 }>(bytes),
        32..36 => decode_within::<T, { 1 << 36 }>(bytes),
        _ => decode_within::<T, { 1 << 44 }>(bytes),
    }
}
