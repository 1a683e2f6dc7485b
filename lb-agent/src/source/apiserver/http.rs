//! HTTP with one apiserver: statuses as failures, and bodies whole or by the line.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use http_body_util::BodyExt;
use hyper::{Request, StatusCode, header::RETRY_AFTER};
use kube::{Client, client::Body};
use serde::Deserialize;

use super::follower::Failure;
use crate::source::printable;

const MAX_RETRY_AFTER: u64 = 30;
/// For a page of a list. One object is at most 1.5 MiB in etcd.
const MAX_MESSAGE_BYTES: usize = 512 << 20;

/// The apiserver's own word for what went wrong, in a response or in a watch event.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Status {
    code: u16,
    message: String,
    details: Details,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Details {
    causes: Vec<Cause>,
    retry_after_seconds: u64,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Cause {
    reason: String,
}

impl From<Status> for Failure {
    fn from(status: Status) -> Self {
        let mut causes = status.details.causes.iter();
        if status.code == StatusCode::GONE
            || causes.any(|cause| cause.reason == "ResourceVersionTooLarge")
        {
            return Self::Expired;
        }
        Self::Refused {
            code: status.code,
            message: printable(&status.message),
            retry_after: Duration::from_secs(
                status.details.retry_after_seconds.min(MAX_RETRY_AFTER),
            ),
        }
    }
}

/// A response that is no success gives a [`Failure`] as its error.
pub async fn send(client: &Client, request: Request<Vec<u8>>) -> Result<Response> {
    let (head, body) = client.send(request.map(Body::from)).await?.into_parts();
    let response = Response {
        body,
        buffer: Vec::new(),
        taken: 0,
    };
    if head.status.is_success() {
        return Ok(response);
    }
    let mut status: Status = serde_json::from_slice(&response.whole().await?).unwrap_or_default();
    status.code = head.status.as_u16();
    if let Some(seconds) = head
        .headers
        .get(RETRY_AFTER)
        .and_then(|value| value.to_str().ok()?.parse().ok())
    {
        status.details.retry_after_seconds = seconds;
    }
    Err(Failure::from(status).into())
}

pub struct Response {
    body: Body,
    buffer: Vec<u8>,
    /// How much of `buffer` has been handed out.
    taken: usize,
}

impl Response {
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
        let Some(frame) = self.body.frame().await else {
            return Ok(false);
        };
        if let Some(data) = frame.context("the response broke off")?.data_ref() {
            ensure!(
                self.buffer.len() + data.len() <= MAX_MESSAGE_BYTES,
                "the response is too large"
            );
            self.buffer.extend_from_slice(data);
        }
        Ok(true)
    }
}
