//! Requests a coordinator's status report without joining a job.

use std::time::Duration;

use ringleader_shared::message::{ToCoordinator, ToWorker};
use ringleader_shared::report::Report;
use ringleader_shared::tls::Credentials;
use tokio::sync::mpsc::channel;

use super::connection::{self, CoordinatorConnection, CoordinatorEndpoint, CoordinatorOptions};
use ringleader_core::error::{Error, Result};

const REPORT_TIMEOUT: Duration = Duration::from_secs(10);

/// Fetches the report of all jobs from the coordinator.
pub fn fetch_report(options: &CoordinatorOptions) -> Result<Report> {
    let endpoint = CoordinatorEndpoint::new(options, Credentials::new(&options.token, "status.ringleader"));
    let fetch = async || {
        let CoordinatorConnection { fork_guard, stream, .. } =
            endpoint.connect_to_coordinator().await.map_err(|error| error.to_string())?;
        let ((sender, send_queue), mut report) = (channel(1), None);
        sender.try_send(ToCoordinator::GetReport).expect("the queue is open and empty");
        let handle_message = async |message| {
            if let ToWorker::Report(received_report) = message {
                report = Some(*received_report)
            }
        };
        let result = connection::exchange_frames(stream, fork_guard, send_queue, handle_message).await;
        report.ok_or_else(|| {
            result
                .map_or_else(|error| format!("cannot be used: {error}"), |()| "closed the connection".into())
        })
    };
    // Use a separate thread, because the calling thread may already be inside a tokio runtime.
    let response = std::thread::scope(|scope| {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let thread = std::thread::Builder::new().spawn_scoped(scope, move || {
            runtime.block_on(async { tokio::time::timeout(REPORT_TIMEOUT, fetch()).await })
        })?;
        std::io::Result::Ok(thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
    });
    let response = response
        .map_err(Error::wrap_system_error("start a thread"))?
        .unwrap_or(Err("does not respond".into()));
    response.map_err(|reason| Error::Join(format!("{endpoint} {reason}")))
}
