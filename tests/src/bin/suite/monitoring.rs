//! Tests of the metrics that a Prometheus server scrapes from the coordinator.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::Command;

use anyhow::{Result, ensure};
use ringleader_tests::{Cluster, Process, Skip, wait_until};
use rustix::process::Signal;

use crate::{TestRegistry, add_tests};

pub fn register_tests(tests: &mut TestRegistry) {
    add_tests!(tests: prometheus_scrapes_per_rank_health_calls_and_bytes);
}

/// Sends an HTTP GET for `path` to `address`, and returns the body. Fails unless the status is 200.
pub fn fetch_http_body(address: &str, path: &str) -> Result<String> {
    let (mut stream, mut response) = (TcpStream::connect(address)?, String::new());
    write!(stream, "GET {path} HTTP/1.0\r\n\r\n")?;
    stream.read_to_string(&mut response)?;
    let (head, body) = response.split_once("\r\n\r\n").unwrap_or_default();
    ensure!(head.contains(" 200 "), "{response}");
    Ok(body.into())
}

/// A Prometheus server process that scrapes one coordinator.
pub struct Prometheus {
    address: String,
    _server: (Process, tempfile::TempDir),
}

impl Prometheus {
    pub fn start_server(target: &str) -> Result<Self> {
        let directory = tempfile::tempdir()?;
        let config = format!(
            "scrape_configs: [{{job_name: ringleader, scrape_interval: 200ms, static_configs: [{{targets: ['{target}']}}]}}]"
        );
        std::fs::write(directory.path().join("prometheus.yml"), config)?;
        let address = TcpListener::bind("127.0.0.1:0")?.local_addr()?.to_string();
        let mut command = Command::new("prometheus");
        command.current_dir(&directory).args([
            "--config.file=prometheus.yml",
            "--storage.tsdb.path=data",
            "--web.listen-address",
            &address,
        ]);
        Ok(Self {
            _server: (Process::spawn_command(command).map_err(|_| Skip("needs `prometheus`"))?, directory),
            address,
        })
    }

    /// Runs the instant query `query`, and returns the value of each series.
    pub fn query_values(&self, query: &str) -> Result<Vec<f64>> {
        let escaped: String = query.bytes().map(|byte| format!("%{byte:02x}")).collect();
        let response: serde_json::Value = serde_json::from_str(&fetch_http_body(
            &self.address,
            &format!("/api/v1/query?query={escaped}"),
        )?)?;
        let series = response["data"]["result"].as_array().into_iter().flatten();
        Ok(series.filter_map(|series| series["value"][1].as_str()?.parse().ok()).collect())
    }

    pub fn wait_for_values(&self, query: &str, expected: &[f64]) -> Result<()> {
        wait_until(&format!("{query} to be {expected:?}"), || {
            self.query_values(query).ok().filter(|values| values == expected)
        })
        .map(drop)
    }
}

fn prometheus_scrapes_per_rank_health_calls_and_bytes() -> Result<()> {
    let cluster = Cluster::new(1)?.with_env("RINGLEADER_JOB", "train").with_env("RINGLEADER_DEAD_AFTER", 600);
    let prometheus = Prometheus::start_server(&cluster.http_address)?;
    let mut ranks = cluster.spawn_job(&[3], (), || {
        let comm = ringleader::join()?;
        (0..7).try_for_each(|_| comm.all_reduce(&mut [1.0f32; 250], ringleader::Op::Sum))?;
        std::io::stdin().read_line(&mut String::new()).map(drop).map_err(Into::into)
    })?;
    ensure!(fetch_http_body(&cluster.http_address, "/healthz")? == "ok\n");
    for rank in 0..3 {
        let labels = format!("job_name='train',rank='{rank}'");
        prometheus.wait_for_values(&format!("ringleader_rank_up{{{labels}}}"), &[1.0])?;
        prometheus
            .wait_for_values(&format!("ringleader_calls_total{{{labels},operation='all_reduce'}}"), &[7.0])?;
        prometheus.wait_for_values(
            &format!("ringleader_bytes_total{{{labels},operation='all_reduce'}}"),
            &[7000.0],
        )?;
    }
    ranks[1].send_signal(Signal::STOP);
    ranks[2].send_signal(Signal::KILL);
    for (rank, up) in [(1, 0.0), (2, 0.0), (0, 1.0)] {
        prometheus.wait_for_values(&format!("ringleader_rank_up{{rank='{rank}'}}"), &[up])?;
    }
    drop(ranks);
    prometheus.wait_for_values("{job_name='train'}", &[])
}
