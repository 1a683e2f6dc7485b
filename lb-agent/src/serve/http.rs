//! A small HTTP server with bounded connections, request size and time.

use std::{
    convert::Infallible,
    io,
    net::{Ipv6Addr, SocketAddr},
    time::Duration,
};

use hyper::{
    StatusCode,
    header::{CONTENT_TYPE, HeaderValue, X_CONTENT_TYPE_OPTIONS},
    server::conn::http1,
    service::service_fn,
};
use hyper_util::rt::TokioIo;
use socket2::{Domain, Socket, Type};
use tokio::{net::TcpListener, time::sleep};

use super::connections::{ACCEPT_ERROR_PAUSE, Connections};

const MAX_REQUEST_BYTES: usize = 16 << 10;
const CONNECTION_TIMEOUT: Duration = Duration::from_secs(10);
const BIND_RETRY_GAP: Duration = Duration::from_millis(100);
const BACKLOG: i32 = 128;

pub type Response = hyper::Response<String>;

pub const JSON: &str = "application/json";
pub const TEXT: &str = "text/plain; charset=utf-8";

/// How a listener treats its address.
#[derive(Clone, Copy, PartialEq)]
pub enum Binding {
    /// The unspecified address means both families, as in Go and so in kube-proxy.
    LikeGo,
    /// It takes only that family. The node need not have the address, which a local route may deliver.
    Exact,
}

pub fn response(status: StatusCode, content_type: &'static str, body: String) -> Response {
    let mut response = Response::new(body);
    *response.status_mut() = status;
    response
        .headers_mut()
        .insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    response
        .headers_mut()
        .insert(X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    response
}

pub fn not_found() -> Response {
    response(
        StatusCode::NOT_FOUND,
        TEXT,
        "404 page not found\n".to_owned(),
    )
}

pub fn health_status(is_healthy: bool) -> StatusCode {
    if is_healthy {
        StatusCode::OK
    } else {
        StatusCode::SERVICE_UNAVAILABLE
    }
}

/// Answers each request by its path, for ever.
///
/// A port that is taken is waited for: during a migration kube-proxy holds it until it stops.
pub async fn serve<F>(
    purpose: String,
    address: SocketAddr,
    binding: Binding,
    answer: impl Fn(&str) -> F + Clone + Send + Sync + 'static,
) where
    F: Future<Output = Response> + Send,
{
    let mut has_warned = false;
    let listener = loop {
        match bind(address, binding) {
            Ok(listener) => break listener,
            Err(error) if !std::mem::replace(&mut has_warned, true) => {
                tracing::warn!(
                    "cannot listen on {address} for {purpose}: {error}; will take the port once it is free"
                );
            }
            Err(_) => {}
        }
        sleep(BIND_RETRY_GAP).await;
    };
    if has_warned {
        tracing::info!("now listening on {address} for {purpose}");
    }
    let mut connections = Connections::default();
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            sleep(ACCEPT_ERROR_PAUSE).await;
            continue;
        };
        let answer = answer.clone();
        connections.spawn(async move {
            let service = service_fn(|request| {
                let response = answer(request.uri().path());
                async { Ok::<_, Infallible>(response.await) }
            });
            let mut builder = http1::Builder::new();
            let connection = builder
                .keep_alive(false)
                .half_close(true)
                .max_buf_size(MAX_REQUEST_BYTES)
                .serve_connection(TokioIo::new(stream), service);
            let _ = tokio::time::timeout(CONNECTION_TIMEOUT, connection).await;
        });
    }
}

fn bind(address: SocketAddr, binding: Binding) -> io::Result<TcpListener> {
    let both = SocketAddr::new(Ipv6Addr::UNSPECIFIED.into(), address.port());
    let (socket, address) = match Socket::new(Domain::IPV6, Type::STREAM, None) {
        Ok(socket) if address.ip().is_unspecified() && binding == Binding::LikeGo => (socket, both),
        _ => (
            Socket::new(Domain::for_address(address), Type::STREAM, None)?,
            address,
        ),
    };
    if address.is_ipv6() {
        socket.set_only_v6(binding == Binding::Exact)?;
    }
    socket.set_freebind_v4(binding == Binding::Exact)?;
    socket.set_reuse_address(true)?;
    socket.set_nonblocking(true)?;
    socket.bind(&address.into())?;
    socket.listen(BACKLOG)?;
    TcpListener::from_std(socket.into())
}
