//! HTTP with one apiserver.

use std::{convert::Infallible, fmt, time::Duration};

use anyhow::{Context, Result, ensure};
use http_body_util::BodyExt;
use hyper::{Request, StatusCode, header::RETRY_AFTER};
use kube::{Client, Config, client::Body};
use serde::Deserialize;
use tokio::time::{sleep, timeout};

use crate::source::SharedStatus;

/// Together these bound how long a silent apiserver goes unnoticed.
const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(4);
const HEARTBEAT_TIMEOUT: Duration = Duration::from_secs(5);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
/// A live watch sends a bookmark every minute.
const READ_TIMEOUT: Duration = Duration::from_secs(100);
const MAX_RETRY_AFTER: Duration = Duration::from_secs(30);
/// For a page of a list. One object is at most 1.5 MiB in etcd.
const MAX_MESSAGE_BYTES: usize = 512 << 20;

/// The apiserver's own word for what went wrong: the `Status` of a response or of a watch event.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct ApiError {
    code: u16,
    message: String,
    #[serde(skip)]
    retry_after: Option<Duration>,
}

impl ApiError {
    /// Our resource version is too old for it, or too new, as after a restore of etcd.
    pub fn needs_relist(&self) -> bool {
        self.code == StatusCode::GONE || self.message.contains("Too large resource version")
    }

    pub fn is_not_found(&self) -> bool {
        self.code == StatusCode::NOT_FOUND
    }

    pub fn retry_after(&self) -> Option<Duration> {
        self.retry_after
    }
}

impl fmt::Display for ApiError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "status {}: {}", self.code, self.message)
    }
}

impl std::error::Error for ApiError {}

pub struct Connection(Client);

impl Connection {
    pub fn open(mut config: Config) -> Result<Self> {
        config.connect_timeout = Some(CONNECT_TIMEOUT);
        // The caller backs off, and may do better at another apiserver.
        config.default_retry = false;
        Ok(Self(Client::try_from(config)?))
    }

    pub async fn send(&self, request: Request<Vec<u8>>) -> Result<Reply> {
        let response = timeout(READ_TIMEOUT, self.0.send(request.map(Body::from)))
            .await
            .context("no response")??;
        let (head, body) = response.into_parts();
        let reply = Reply {
            body,
            buffer: Vec::new(),
            taken: 0,
        };
        if head.status.is_success() {
            return Ok(reply);
        }
        let retry_after = head
            .headers
            .get(RETRY_AFTER)
            .and_then(|value| value.to_str().ok()?.parse().ok());
        Err(ApiError {
            code: head.status.as_u16(),
            retry_after: retry_after
                .map(|seconds| Duration::from_secs(seconds).min(MAX_RETRY_AFTER)),
            ..serde_json::from_slice(&reply.whole().await?).unwrap_or_default()
        }
        .into())
    }

    /// A watch on a quiet cluster and a watch on a dead apiserver look alike for a minute, so this
    /// asks for something cheap. Any answer at all will do.
    pub async fn heartbeat(&self, status: &SharedStatus) -> Result<Infallible> {
        loop {
            sleep(HEARTBEAT_INTERVAL).await;
            let ask = async {
                self.send(Request::get("/version").body(Vec::new())?)
                    .await?
                    .whole()
                    .await
            };
            match timeout(HEARTBEAT_TIMEOUT, ask)
                .await
                .context("it has gone silent")?
            {
                Err(error) if !error.is::<ApiError>() => return Err(error),
                _ => status.succeeded(),
            }
        }
    }
}

/// The body of a response.
pub struct Reply {
    body: Body,
    buffer: Vec<u8>,
    /// How much of `buffer` has been handed out.
    taken: usize,
}

impl Reply {
    pub async fn whole(mut self) -> Result<Vec<u8>> {
        while self.fill().await? {}
        Ok(self.buffer)
    }

    /// `None` at the end. A last line without its newline was cut off, and is dropped.
    pub async fn line(&mut self) -> Result<Option<&[u8]>> {
        let mut searched = self.taken;
        loop {
            if let Some(length) = self.buffer[searched..]
                .iter()
                .position(|&byte| byte == b'\n')
            {
                let start = std::mem::replace(&mut self.taken, searched + length + 1);
                return Ok(Some(&self.buffer[start..self.taken]));
            }
            self.buffer.drain(..std::mem::take(&mut self.taken));
            searched = self.buffer.len();
            if !self.fill().await? {
                return Ok(None);
            }
        }
    }

    /// False at the end of the body.
    async fn fill(&mut self) -> Result<bool> {
        let Some(frame) = timeout(READ_TIMEOUT, self.body.frame())
            .await
            .context("the response has stalled")?
        else {
            return Ok(false);
        };
        if let Some(data) = frame?.data_ref() {
            ensure!(
                self.buffer.len() + data.len() <= MAX_MESSAGE_BYTES,
                "the response is too large"
            );
            self.buffer.extend_from_slice(data);
        }
        Ok(true)
    }
}
