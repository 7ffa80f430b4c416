//! The `RING_CONFIG` file of mistral.rs.

use std::fs::File;
use std::io::{self, Read};
use std::net::IpAddr;

use ringleader_core::error::{Error, Result};
use ringleader_shared::limits::MAX_RANKS;
use serde::Deserialize;

use super::launch_info::{JobIdParts, LaunchInfo, MasterHost};

const MAX_FILE_BYTES: u64 = 64 << 10;

/// `right_ip` and `right_port` are ignored, because the coordinator builds the ring.
#[derive(Deserialize)]
struct RingConfig {
    master_ip: Option<String>,
    master_port: u16,
    port: Option<u16>,
    rank: usize,
    world_size: u32,
}

pub fn read_ring_config(path: &str) -> Result<LaunchInfo> {
    let format_error = |cause: &dyn std::fmt::Display| format!("cannot use RING_CONFIG, {path:?}: {cause}");
    let file = parse_file(path).map_err(|cause| Error::Setting(format_error(&cause)))?;
    let is_address =
        |host: &&str| !host.is_empty() && !host.parse::<IpAddr>().is_ok_and(|ip| ip.is_unspecified());
    let master_host = match file.master_ip.as_deref().map(str::trim) {
        None | Some("") if file.rank != 0 => {
            MasterHost::Unknown(format_error(&"`master_ip` is required on every rank except rank 0"))
        }
        // Linux connects to the local host for an unspecified address.
        master_ip => MasterHost::RankSpecific(master_ip.filter(is_address).unwrap_or("127.0.0.1").into()),
    };
    Ok(LaunchInfo {
        launcher: "ring",
        rank: file.rank,
        world_size: Some(file.world_size),
        job_id: JobIdParts { parts: vec![file.master_port.to_string()], is_unique: false },
        master_host,
        is_single_host: false,
        coordinator_port: Some(file.master_port),
        worker_port: file.port.filter(|&port| port != file.master_port),
    })
}

fn parse_file(path: &str) -> io::Result<RingConfig> {
    let mut bytes = Vec::new();
    File::open(path)?.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > MAX_FILE_BYTES {
        return Err(io::Error::other(format!("the file exceeds the limit of {MAX_FILE_BYTES} bytes")));
    }
    let json =
        str::from_utf8(&bytes).map_err(|cause| io::Error::other(format!("expected UTF-8: {cause}")))?;
    let file: RingConfig = serde_json::from_str(json.trim_start_matches('\u{feff}')).map_err(|cause| {
        io::Error::other(format!(
            "expected a JSON object whose ports, `rank` and `world_size` are integers: {cause}"
        ))
    })?;
    let RingConfig { rank, world_size, .. } = file;
    if !(1..=MAX_RANKS).contains(&world_size) || rank >= world_size as usize {
        return Err(io::Error::other(format!(
            "expected 0 <= `rank` < `world_size` <= {MAX_RANKS}, got `rank` {rank} and `world_size` {world_size}"
        )));
    }
    if file.master_port == 0 {
        return Err(io::Error::other("`master_port` must be between 1 and 65535, got 0"));
    }
    Ok(file)
}
