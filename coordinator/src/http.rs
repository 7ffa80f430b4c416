//! The read-only HTTP endpoints.

use std::future::poll_fn;
use std::io;
use std::net::TcpListener;
use std::pin::Pin;
use std::sync::Arc;
use std::task::Poll;

use actix_web::{App, HttpResponse, HttpServer, web};

use crate::observe::StatusStore;

/// Serves HTTP on `listener` in a separate thread, so that a large scrape never delays a heartbeat.
pub async fn start_http_server(listener: TcpListener, status_store: Arc<StatusStore>) -> io::Result<()> {
    let status_store = web::Data::from(status_store);
    let make_app = move || {
        App::new()
            .app_data(status_store.clone())
            .route("/", web::get().to(handle_page))
            .route("/api/status", web::get().to(handle_status))
            .route("/metrics", web::get().to(handle_metrics))
            .route("/healthz", web::get().to(async || "ok\n"))
    };
    // Additional connections stay in the listen backlog, so they cannot exhaust the workers' descriptors.
    let max_connections = ringleader_shared::listener::get_descriptor_limit() / 4;
    let server = HttpServer::new(make_app).workers(1).max_connections(max_connections).disable_signals();
    let mut server = server.listen(listener)?.run();
    // The first poll starts the server's threads, so it returns any error from doing so.
    if let Poll::Ready(result) = poll_fn(|context| Poll::Ready(Pin::new(&mut server).poll(context))).await {
        return result;
    }
    actix::spawn(async {
        // The jobs do not depend on HTTP, so they continue. Monitoring sees its scrapes fail.
        if let Err(error) = server.await {
            tracing::error!("the HTTP server has stopped: {error}");
        }
    });
    Ok(())
}

async fn handle_metrics(status_store: web::Data<StatusStore>) -> HttpResponse {
    HttpResponse::Ok()
        .content_type("text/plain; version=0.0.4; charset=utf-8")
        .body(status_store.render_metrics())
}

async fn handle_status(status_store: web::Data<StatusStore>) -> HttpResponse {
    HttpResponse::Ok().insert_header(("X-Content-Type-Options", "nosniff")).json(status_store.make_report())
}

async fn handle_page() -> HttpResponse {
    let policy = "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data:; connect-src 'self'";
    let mut response = HttpResponse::Ok();
    response
        .content_type("text/html; charset=utf-8")
        .insert_header(("Content-Security-Policy", policy))
        .body(include_str!("page.html"))
}
