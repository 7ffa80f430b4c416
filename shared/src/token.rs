//! The cluster's shared secret: loading it, and deriving keys from it.

use std::io::{self, Read, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::{env, fmt, fs};

use ring::{hkdf, hmac};

use crate::ids::generate_random_bytes;
use crate::limits::{MAX_TOKEN_BYTES, MIN_TOKEN_CHARS};

/// An error from loading or validating a token.
#[derive(Debug, thiserror::Error)]
pub enum TokenError {
    /// The token is shorter than the minimum length.
    #[error(
        "the token in {origin} has {length} characters, but needs at least {MIN_TOKEN_CHARS}; \
         `ringleader token --new` prints a strong one"
    )]
    Weak {
        /// The variable, file or configuration that supplied the token.
        origin: String,
        /// The token's length in characters.
        length: usize,
    },
    /// The token, or its file, is longer than the maximum length.
    #[error(
        "the token in {origin} has more than {MAX_TOKEN_BYTES} bytes; `ringleader token --new` prints a valid one"
    )]
    TooLong {
        /// The variable, file or configuration that supplied the token.
        origin: String,
    },
    /// The token file cannot be read or created.
    #[error("cannot use the token file {}: {cause}; fix the file, or set RINGLEADER_TOKEN", path.display())]
    File {
        /// The path of the token file.
        path: PathBuf,
        /// The underlying I/O error.
        cause: io::Error,
    },
    /// There is no home directory in which to create the default token file.
    #[error(
        "there is no home directory for the default token file; set RINGLEADER_TOKEN or RINGLEADER_TOKEN_FILE"
    )]
    NoHome,
}

/// The shared secret that authenticates a process to a cluster. Its `Debug` output is redacted.
#[derive(Clone)]
pub struct Token(String);

impl Token {
    /// Creates a token from `text`, ignoring surrounding whitespace and a leading byte-order mark.
    pub fn new(text: &str) -> Result<Self, TokenError> {
        Self::validate_text(text, "the configuration")
    }

    /// Generates a token of 256 random bits.
    pub fn generate() -> Self {
        Self(hex::encode(generate_random_bytes::<32>()))
    }

    /// Loads the token from `RINGLEADER_TOKEN`, else from the file at `RINGLEADER_TOKEN_FILE`, else from the
    /// user's default token file, which is created on first use.
    pub fn from_env() -> Result<Self, TokenError> {
        let get_variable = |name| env::var_os(name).filter(|value| !value.is_empty());
        if let Some(text) = get_variable("RINGLEADER_TOKEN") {
            return Self::validate_text(&text.to_string_lossy(), "RINGLEADER_TOKEN");
        }
        if let Some(path) = get_variable("RINGLEADER_TOKEN_FILE") {
            return Self::from_file(Path::new(&path));
        }
        let config_directory = get_variable("XDG_CONFIG_HOME")
            .map(PathBuf::from)
            .or_else(|| Some(env::home_dir()?.join(".config")));
        let path = config_directory.ok_or(TokenError::NoHome)?.join("ringleader/token");
        if !path.exists() {
            create_token_file(&path).map_err(|cause| TokenError::File { path: path.clone(), cause })?;
        }
        Self::from_file(&path)
    }

    fn from_file(path: &Path) -> Result<Self, TokenError> {
        let mut text = String::new();
        fs::File::open(path)
            .and_then(|file| file.take(MAX_TOKEN_BYTES as u64 + 1).read_to_string(&mut text))
            .map_err(|cause| TokenError::File { path: path.into(), cause })?;
        Self::validate_text(&text, &path.display().to_string())
    }

    fn validate_text(text: &str, origin: &str) -> Result<Self, TokenError> {
        if text.len() > MAX_TOKEN_BYTES {
            return Err(TokenError::TooLong { origin: origin.into() });
        }
        let text = text.trim_start_matches('\u{feff}').trim();
        match text.chars().count() {
            length if length < MIN_TOKEN_CHARS => Err(TokenError::Weak { origin: origin.into(), length }),
            _ => Ok(Self(text.into())),
        }
    }

    /// Returns the secret text. Do not write it to logs or command lines.
    pub fn expose(&self) -> &str {
        &self.0
    }

    /// Derives an HKDF key for `purpose`. It reveals neither the token nor the keys for other purposes.
    pub(crate) fn derive_key(&self, purpose: &str) -> [u8; 32] {
        let mut key = [0; 32];
        hkdf::Salt::new(hkdf::HKDF_SHA256, b"ringleader")
            .extract(self.0.as_bytes())
            .expand(&[purpose.as_bytes()], hkdf::HKDF_SHA256)
            .and_then(|material| material.fill(&mut key))
            .expect("HKDF-SHA256 yields 32 bytes");
        key
    }

    fn derive_proof_key(&self) -> hmac::Key {
        hmac::Key::new(hmac::HMAC_SHA256, &self.derive_key("proof"))
    }

    /// Returns an HMAC of `message` that proves possession of the token.
    pub fn prove(&self, message: &[u8]) -> [u8; 32] {
        hmac::sign(&self.derive_proof_key(), message).as_ref().try_into().expect("HMAC-SHA256 has 32 bytes")
    }

    /// Checks in constant time that `proof` is the result of [`prove`](Self::prove) for `message`.
    pub fn verify(&self, message: &[u8], proof: &[u8]) -> bool {
        hmac::verify(&self.derive_proof_key(), message, proof).is_ok()
    }
}

impl fmt::Debug for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Token(..)")
    }
}

/// Creates a token file at `path` atomically. If several ranks race, one succeeds and the others keep its
/// file, so no rank reads a partial file.
fn create_token_file(path: &Path) -> io::Result<()> {
    let directory = path.parent().expect("the token path has a parent directory");
    fs::DirBuilder::new().recursive(true).mode(0o700).create(directory)?;
    let mut file = tempfile::NamedTempFile::new_in(directory)?; // mode 0600
    writeln!(file, "{}", Token::generate().expose())?;
    file.as_file().sync_all()?;
    match file.persist_noclobber(path) {
        Err(persist_error) if persist_error.error.kind() != io::ErrorKind::AlreadyExists => {
            Err(persist_error.error)
        }
        _ => Ok(()),
    }
}
