//! The single definition of every setting. Each is a method of [`Config`](crate::Config), a `RINGLEADER_` environment
//! variable and a flag of the `ringleader` command, all with the same name.

use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use ringleader_shared::address::Address;
use ringleader_shared::call::Algorithm;
use ringleader_shared::gpu::BackendChoice;
use ringleader_shared::ids::{JobName, ParseError, WorldSize};
use ringleader_shared::plan::LinkChoice;
use strum::VariantNames;

/// The description of one setting.
pub struct Setting {
    /// The name of the setting's [`Config`](crate::Config) method, such as `dead_after`.
    pub name: &'static str,
    /// The help text.
    pub help: &'static str,
    /// Whether the setting is a boolean, whose command-line flag needs no value.
    pub is_switch: bool,
    pub(crate) parse_into: fn(&mut SettingValues, &str) -> Result<(), ParseError>,
}

impl Setting {
    /// Returns the name of the setting's environment variable, such as `RINGLEADER_DEAD_AFTER`.
    pub fn variable(&self) -> String {
        format!("RINGLEADER_{}", self.name.to_uppercase())
    }
}

macro_rules! define_settings {
    ($($(#[doc = $help:literal])+ $name:ident: $type:ty = $parse:expr;)*) => {
        /// The value of each setting, or `None` if it is unset.
        #[derive(Debug, Clone, Default)]
        pub(crate) struct SettingValues {
            $(pub $name: Option<$type>,)*
        }

        /// The descriptions of all settings.
        pub const SETTINGS: &[Setting] = &[$(Setting {
            name: stringify!($name),
            help: concat!($($help),+).trim_ascii(),
            is_switch: matches!(stringify!($type).as_bytes(), b"bool"),
            parse_into: |values, text| $parse(text).map(|value| values.$name = Some(value)),
        }),*];

        /// Expands to one builder method for each setting, in a type that has the field `values`.
        macro_rules! define_setters {
            () => {$(
                $(#[doc = $help])+
                pub fn $name(mut self, $name: $type) -> Self {
                    self.values.$name = Some($name);
                    self
                }
            )*};
        }
        pub(crate) use define_setters;
    };
}

define_settings! {
    /// The coordinator's address: `host`, `host:port` or `[v6]:port`. The default port is 29700.
    coordinator: Address = str::parse;
    /// The job name, for a coordinator that serves several jobs. Default: `default`.
    job: JobName = str::parse;
    /// The number of ranks: `N`, or `MIN:MAX` for an elastic job.
    world_size: WorldSize = str::parse;
    /// The rank to request. By default the coordinator assigns one.
    rank: usize = parse_index;
    /// Whether to join an elastic job only if it is already running, and never start a new one.
    joiner: bool = parse_bool;
    /// For GPU buffers: `auto` (NCCL, falling back to host staging), `nccl` (no fallback), or `native`.
    backend: BackendChoice = parse_choice;
    /// The ordinal of this rank's GPU. Default: the device of the first GPU buffer, or the local rank.
    gpu: usize = parse_index;
    /// The path of the NCCL library or its directory. By default the standard locations are searched.
    nccl_path: PathBuf = |text: &str| Ok(text.into());
    /// `auto` (shared memory, else QUIC, else TLS on TCP), or for every peer `quic`, `tcp` or `tcp-plain`.
    link: LinkChoice = parse_choice;
    /// The timeout for a call or for joining, such as `30s`. Default: 10 minutes.
    timeout: Duration = parse_duration;
    /// The heartbeat timeout after which a rank is dead. Default: 10 s in a fixed job, 2 s in an elastic one.
    dead_after: Duration = parse_dead_after;
    /// This rank's external address, if it is behind a port mapping: `host` or `host:port`.
    advertise: Address = |text| Address::parse(text, 0);
    /// The UDP and TCP port for peers, or a range such as `29800-29807`. Default: any free port.
    port: RangeInclusive<u16> = parse_ports;
    /// This rank's site, if the cluster has several. The ranks of a zone are contiguous in the ring.
    zone: String = |text: &str| Ok(text.to_owned());
    /// `auto`, `ring`, `log` (also called `tree`), `direct` or `hierarchical`.
    algorithm: Algorithm = parse_choice;
    /// Whether the same inputs must give bitwise identical results regardless of size, offset, link or
    /// placement. It forces the `direct` algorithm.
    reproducible: bool = parse_bool;
    /// The size of the buckets into which small tensors are fused, such as `4M`. Default: 1 MiB.
    bucket_size: usize = parse_size;
}

/// Parses a positive duration, such as `30`, `1.5s`, `250ms` or `10min`. A bare number is in seconds.
pub fn parse_duration(text: &str) -> Result<Duration, ParseError> {
    let seconds = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    let duration = seconds.or_else(|| humantime::parse_duration(&text.to_lowercase()).ok());
    // Cap the duration at 100 years, so that adding it to an `Instant` cannot overflow.
    duration
        .map(|duration| duration.min(Duration::from_secs(100 * 365 * 86_400)))
        .filter(|duration| !duration.is_zero())
        .ok_or(ParseError("expected a positive duration, such as 30, 30s or 10min".into()))
}

/// Parses a number of bytes, such as `8`, `64m` or `64MiB`. `K`, `M` and `G` are powers of 1024.
pub fn parse_size(text: &str) -> Result<usize, ParseError> {
    let bytes = parse_size::Config::new().with_binary().parse_size(text);
    bytes
        .map(|bytes| bytes as usize)
        .map_err(|_| ParseError("expected a size such as 512, 8K or 64MiB".into()))
}

/// Parses a duration like [`parse_duration`], and requires it to span several heartbeat intervals.
pub fn parse_dead_after(text: &str) -> Result<Duration, ParseError> {
    let min_timeout = ringleader_shared::limits::SUSPECT_TIMEOUT;
    let timeout = parse_duration(text)?;
    if timeout >= min_timeout {
        Ok(timeout)
    } else {
        Err(ParseError(format!("expected at least {min_timeout:?}, or live ranks would be evicted")))
    }
}

fn parse_ports(text: &str) -> Result<RangeInclusive<u16>, ParseError> {
    let (first, last) = text.split_once(['-', ':']).unwrap_or((text, text));
    let ports = first.trim().parse().ok().zip(last.trim().parse().ok()).map(|(first, last)| first..=last);
    ports
        .filter(|ports| !ports.is_empty())
        .ok_or(ParseError("expected a port, or a range such as 29800-29807".into()))
}

fn parse_index(text: &str) -> Result<usize, ParseError> {
    text.parse().map_err(|_| ParseError("expected a non-negative integer".into()))
}

fn parse_choice<T: FromStr + VariantNames>(text: &str) -> Result<T, ParseError> {
    text.parse().map_err(|_| ParseError(format!("expected one of {}", T::VARIANTS.join(", "))))
}

fn parse_bool(text: &str) -> Result<bool, ParseError> {
    match text.to_lowercase().as_str() {
        "1" | "true" | "yes" | "on" => Ok(true),
        "0" | "false" | "no" | "off" => Ok(false),
        _ => Err(ParseError("expected true or false".into())),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn durations_sizes_and_choices_parse_in_supported_formats() {
        for text in ["90", "90s", "90 S", "1.5min", "1m 30s", "90000ms"] {
            assert_eq!(parse_duration(text), Ok(Duration::from_secs(90)), "{text}");
        }
        for text in ["64m", "64M", "64MiB", "64 MB", "65536k", "67108864"] {
            assert_eq!(parse_size(text), Ok(64 << 20), "{text}");
        }
        for text in ["0", "-1", "nan", "soon"] {
            assert!(parse_duration(text).is_err(), "{text}");
        }
        assert_eq!(parse_choice("QUIC"), Ok(LinkChoice::Quic));
        assert_eq!(parse_choice("tree"), Ok(Algorithm::Log));
    }
}
