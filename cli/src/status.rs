//! `ringleader status`: fetches job reports from coordinators, and prints them as text or JSON.

use std::fmt::Write;
use std::io::IsTerminal;
use std::time::Duration;

use anyhow::{Context, Result};
use ringleader::report::{CallReport, Finding, Health, JobReport, LinkHealth, RankReport, Report};
use ringleader::{Address, Config};
use ringleader_shared::discovery;
use ringleader_shared::ids::Text;

use crate::output::{print_line, print_message};

/// In a job with more ranks than this, only culprits and unhealthy ranks are listed.
const MAX_LISTED_RANKS: usize = 32;
const MAX_LISTED_EVENTS: usize = 5;

#[derive(clap::Args)]
pub struct Args {
    /// The coordinator to query, as in RINGLEADER_COORDINATOR. By default, all of this user's coordinators
    /// on this host, including those embedded in `ringleader run` or in a rank 0.
    #[arg(long, value_name = "ADDRESS")]
    coordinator: Option<String>,
    /// Show only the job with this name.
    #[arg(long, value_name = "NAME")]
    job: Option<String>,
    /// Print the full report as one line of JSON.
    #[arg(long)]
    json: bool,
    /// Refresh the output every second.
    #[arg(long)]
    watch: bool,
}

pub fn main(args: &Args) -> Result<u8> {
    loop {
        let (report, errors) = fetch_report(args)?;
        // After an error, an empty report would wrongly state that there are no jobs.
        if !report.jobs.is_empty() || errors.is_empty() {
            let should_clear_screen = args.watch && !args.json && std::io::stdout().is_terminal();
            print_line(format_args!(
                "{}{}",
                if should_clear_screen { "\x1b[H\x1b[2J" } else { "" },
                if args.json { serde_json::to_string(&report)? } else { render_report(&report)? }
            ))?;
        }
        errors.iter().for_each(print_message);
        if !args.watch {
            return Ok(u8::from(!errors.is_empty()));
        }
        std::thread::sleep(Duration::from_secs(1));
    }
}

/// Returns the selected jobs of the coordinators that responded, and the errors of the others.
fn fetch_report(args: &Args) -> Result<(Report, Vec<ringleader::Error>)> {
    let config = Config::from_env()?;
    let configured_address = args
        .coordinator
        .clone()
        .or(std::env::var("RINGLEADER_COORDINATOR").ok().filter(|value| !value.trim().is_empty()));
    let results = match configured_address {
        Some(address) => vec![config.set("coordinator", &address)?.inspect()],
        None => inspect_local_coordinators(&config)
            .context("cannot discover local coordinators; specify one with --coordinator")?,
    };
    let (mut jobs, mut errors) = (Vec::new(), Vec::new());
    for result in results {
        match result {
            Ok(report) => jobs.extend(report.jobs),
            Err(error) => errors.push(error),
        }
    }
    jobs.retain(|job| args.job.clone().is_none_or(|name| Text(name).to_string() == job.name));
    Ok((Report { jobs }, errors))
}

fn inspect_local_coordinators(config: &Config) -> std::io::Result<Vec<ringleader::Result<Report>>> {
    let mut results = Vec::new();
    for address in discovery::list_coordinators()? {
        let result = config.clone().coordinator(Address::from(address)).inspect();
        // A coordinator that has exited since it was discovered has no jobs.
        if result.is_ok() || discovery::list_coordinators()?.contains(&address) {
            results.push(result);
        }
    }
    Ok(results)
}

fn render_report(report: &Report) -> Result<String> {
    let mut text = String::new();
    report.jobs.iter().try_for_each(|job| render_job(&mut text, job))?;
    Ok(if text.is_empty() { "no jobs".into() } else { text.trim_end().into() })
}

fn render_job(text: &mut String, job: &JobReport) -> std::fmt::Result {
    let ended_suffix = if job.ended { ", ended" } else { "" };
    writeln!(
        text,
        "job {}: epoch {}, {} ranks of {}, {} joiners{ended_suffix}",
        job.name,
        job.epoch,
        job.ranks.len(),
        job.world_size,
        job.joiners
    )?;
    writeln!(text, "  {}: {}", job.diagnosis.finding, job.diagnosis.sentence)?;
    let is_anomalous = |rank: &&RankReport| {
        job.diagnosis.culprits.contains(&rank.rank) || !matches!(rank.health, Health::Healthy | Health::Left)
    };
    let listed_ranks: Vec<_> = job
        .ranks
        .iter()
        .filter(|rank| job.ranks.len() <= MAX_LISTED_RANKS || is_anomalous(rank))
        .take(MAX_LISTED_RANKS)
        .collect();
    if !listed_ranks.is_empty() {
        let header = ["rank", "host", "pid", "health", "backend", "links", "calls", "now"].map(String::from);
        render_table(
            text,
            &[vec![header], listed_ranks.iter().map(|rank| format_rank_row(rank)).collect()].concat(),
        )?;
    }
    if listed_ranks.len() < job.ranks.len() {
        writeln!(text, "  {} more ranks are in --json", job.ranks.len() - listed_ranks.len())?;
    }
    let hosts =
        job.ring.chunk_by(|left, right| job.ranks[left.index()].island == job.ranks[right.index()].island);
    let hosts: Vec<_> =
        hosts.map(|ranks| ranks.iter().map(ToString::to_string).collect::<Vec<_>>().join(" ")).collect();
    if !hosts.is_empty() {
        let ellipsis = if hosts.len() > MAX_LISTED_RANKS { " > ..." } else { "" };
        writeln!(text, "  ring: [{}]{ellipsis}", hosts[..hosts.len().min(MAX_LISTED_RANKS)].join("] > ["))?;
    }
    for rank in &listed_ranks {
        rank.fallbacks
            .iter()
            .try_for_each(|reason| writeln!(text, "  rank {} stages GPU buffers: {reason}", rank.rank))?;
        for link in rank.links.iter().filter(|link| link.health != LinkHealth::Healthy) {
            let (megabytes_per_second, loss_percent, round_trip_ms) =
                (link.bytes_per_second / 1e6, 100.0 * link.loss, 1e3 * link.round_trip);
            writeln!(
                text,
                "  link {} > {} is {}: {megabytes_per_second:.1} MB/s, {loss_percent:.1}% lost, round trip {round_trip_ms:.2} ms",
                rank.rank, link.peer, link.health
            )?;
        }
    }
    let shows_recent_calls =
        !matches!(job.diagnosis.finding, Finding::SlowLink | Finding::LossyLink | Finding::Straggler);
    for rank in listed_ranks
        .into_iter()
        .filter(is_anomalous)
        .filter(|_| shows_recent_calls)
        .take(4)
        .chain(job.casualties.last())
    {
        writeln!(
            text,
            "  last calls of rank {} ({}, pid {}, {}):",
            rank.rank, rank.host, rank.pid, rank.health
        )?;
        rank.recent.iter().try_for_each(|call| {
            writeln!(text, "    {:7.1} s ago  {}", call.age, describe_call(call, "took"))
        })?;
    }
    for event in &job.events[job.events.len().saturating_sub(MAX_LISTED_EVENTS)..] {
        writeln!(text, "  {:7.1} s ago  {}", event.age, event.text)?;
    }
    writeln!(text)
}

fn format_rank_row(rank: &RankReport) -> [String; 8] {
    let links: Vec<_> = rank.link_kinds.iter().map(ToString::to_string).collect();
    let current_call = rank
        .waiting
        .as_ref()
        .filter(|_| rank.health != Health::Left)
        .map(|call| describe_call(call, "has waited"));
    let (rank_number, pid, health, call_count) =
        (rank.rank.to_string(), rank.pid.to_string(), rank.health.to_string(), rank.calls.to_string());
    [
        rank_number,
        rank.host.clone(),
        pid,
        health,
        rank.backends.join(","),
        links.join(","),
        call_count,
        current_call.unwrap_or_default(),
    ]
}

fn describe_call(call: &CallReport, verb: &str) -> String {
    let result_text = call.duration.map_or("failed".into(), |seconds| {
        format!("{verb} {:.1?}", Duration::try_from_secs_f64(seconds).unwrap_or_default())
    });
    format!("{} in {} {result_text}", call.call, call.group)
}

fn render_table<const N: usize>(text: &mut String, rows: &[[String; N]]) -> std::fmt::Result {
    let widths: [_; N] =
        std::array::from_fn(|column| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0));
    rows.iter().try_for_each(|row| {
        let cells: Vec<_> = row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}")).collect();
        writeln!(text, "  {}", cells.join("  ").trim_end())
    })
}
