//! Application probes over a connection that is open: HTTP, HTTPS and gRPC's health protocol.
//!
//! Only the head of an HTTP response is read, so no redirect is followed and no body is kept.

use std::{
    net::SocketAddr,
    sync::{Arc, LazyLock},
};

use anyhow::Result;
use http_body_util::Empty;
use hyper::{
    Request,
    body::Bytes,
    client::conn::{http1, http2},
    header::{CONNECTION, HOST, USER_AGENT},
};
use hyper_util::rt::{TokioExecutor, TokioIo};
use kube::client::ConfigExt;
use rustls::{ClientConfig, pki_types::ServerName};
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite},
    net::TcpStream,
};
use tokio_rustls::TlsConnector;
use tonic_health::pb::{
    HealthCheckRequest, health_check_response::ServingStatus, health_client::HealthClient,
};

use super::Complaint;
use crate::model::{Check, CheckKind};

/// For the head of a response, or a message.
const MAX_REPLY_BYTES: usize = 16 << 10;
/// For the whole connection, with its TLS handshake.
const MAX_READ_BYTES: u64 = 64 << 10;

trait Stream: AsyncRead + AsyncWrite + Unpin + Send + 'static {}

impl<T: AsyncRead + AsyncWrite + Unpin + Send + 'static> Stream for T {}

/// Like the kubelet's probes, ours verify no certificate: a pod's names no address, and nothing
/// secret is sent.
static TLS: LazyLock<Option<Arc<ClientConfig>>> = LazyLock::new(|| {
    let mut config = kube::Config::new(hyper::Uri::default());
    (config.accept_invalid_certs, config.root_cert) = (true, Some(Vec::new()));
    config.rustls_client_config().ok().map(Arc::new)
});

pub async fn ask(stream: TcpStream, target: SocketAddr, check: &Check) -> Result<(), Complaint> {
    let host = check
        .host
        .as_deref()
        .map_or_else(|| target.to_string(), str::to_owned);
    let (reader, writer) = stream.into_split();
    let stream = tokio::io::join(reader.take(MAX_READ_BYTES), writer);
    let answer = match check.kind {
        CheckKind::Http => get(stream, &host, check).await,
        CheckKind::Https => get_securely(stream, target, &host, check).await,
        CheckKind::Grpc => call(stream, &host, check).await,
    };
    answer.unwrap_or(Err(Complaint::Garbled))
}

type Answer = Result<Result<(), Complaint>>;

async fn get_securely(
    stream: impl Stream,
    target: SocketAddr,
    host: &str,
    check: &Check,
) -> Answer {
    let name = host.split(':').next().unwrap_or_default().to_owned();
    let name = ServerName::try_from(name).unwrap_or(target.ip().into());
    let connector = TlsConnector::from(TLS.clone().ok_or(std::fmt::Error)?);
    get(connector.connect(name, stream).await?, host, check).await
}

async fn get(stream: impl Stream, host: &str, check: &Check) -> Answer {
    let (mut sender, connection) = http1::Builder::new()
        .max_buf_size(MAX_REPLY_BYTES)
        .handshake(TokioIo::new(stream))
        .await?;
    let request = Request::get(&*check.path)
        .header(HOST, host)
        .header(
            USER_AGENT,
            concat!("holdfast-probe/", env!("CARGO_PKG_VERSION")),
        )
        .header(CONNECTION, "close")
        .body(Empty::<Bytes>::new())?;
    let status = while_driving(connection, sender.send_request(request))
        .await?
        .status()
        .as_u16();
    let is_accepted = check
        .statuses
        .iter()
        .any(|&(low, high)| (low..=high).contains(&status));
    Ok(if is_accepted {
        Ok(())
    } else {
        Err(Complaint::Status(status))
    })
}

async fn call(stream: impl Stream, host: &str, check: &Check) -> Answer {
    let mut builder = http2::Builder::new(TokioExecutor::new());
    builder
        .max_header_list_size(MAX_REPLY_BYTES as u32)
        .initial_stream_window_size(MAX_REPLY_BYTES as u32);
    let (sender, connection) = builder.handshake(TokioIo::new(stream)).await?;
    let channel = tower::service_fn(move |request| sender.clone().send_request(request));
    let mut client = HealthClient::with_origin(channel, format!("http://{host}").parse()?)
        .max_decoding_message_size(MAX_REPLY_BYTES);
    let request = HealthCheckRequest {
        service: check.path.to_string(),
    };
    let reply = while_driving(connection, client.check(request)).await;
    let is_serving = reply.is_ok_and(|reply| reply.get_ref().status() == ServingStatus::Serving);
    Ok(if is_serving {
        Ok(())
    } else {
        Err(Complaint::NotServing)
    })
}

/// A connection that ends fails the request, so only the request's result matters.
async fn while_driving<T>(connection: impl Future, request: impl Future<Output = T>) -> T {
    let drive = async {
        connection.await;
        std::future::pending().await
    };
    tokio::select! {
        result = request => result,
        never = drive => never,
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use tokio::{io::AsyncWriteExt, net::TcpListener};

    use super::*;
    use crate::model::fixtures::http_check;

    #[tokio::test]
    async fn endless_interim_responses_are_not_read_to_their_end() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let target = listener.local_addr().unwrap();
        let stream = TcpStream::connect(target).await.unwrap();
        let (mut server, _) = listener.accept().await.unwrap();
        tokio::spawn(async move {
            server.read_u8().await.unwrap();
            let heads = b"HTTP/1.1 102 Processing\r\n\r\n".repeat(10_000);
            let _ = server.write_all(&heads).await;
            let _ = server.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await;
            tokio::time::sleep(Duration::from_secs(10)).await;
        });
        let answer = ask(stream, target, &http_check()).await;
        assert_eq!(answer, Err(Complaint::Garbled));
    }
}
