//! Just enough HTTP to read health and metrics ports.

use std::io::Read;
use std::net::SocketAddr;

use super::{Failure, Protocol};
use crate::Host;

/// An HTTP response.
#[derive(Debug)]
pub struct Response {
    pub status: u16,
    pub body: String,
    head: String,
}

impl Response {
    pub fn header(&self, name: &str) -> Option<&str> {
        let mut headers = self.head.lines().filter_map(|line| line.split_once(':'));
        headers
            .find(|(key, _)| key.eq_ignore_ascii_case(name))
            .map(|(_, value)| value.trim())
    }

    fn parse(text: &str) -> Option<Self> {
        let (head, body) = text.split_once("\r\n\r\n")?;
        let status = head.split(' ').nth(1)?.parse().ok()?;
        Some(Self {
            status,
            body: body.to_owned(),
            head: head.to_owned(),
        })
    }
}

impl Host {
    /// Fetches a path. HTTP/1.0 keeps the body in one piece.
    pub fn get(&self, server: SocketAddr, path: &str) -> Result<Response, Failure> {
        let connection = self.dial(Protocol::Tcp, server).connect()?;
        connection.send(format!("GET {path} HTTP/1.0\r\nHost: {server}\r\n\r\n").as_bytes())?;
        let mut text = String::new();
        connection.socket().read_to_string(&mut text)?;
        Response::parse(&text).ok_or_else(|| Failure::Other(format!("not HTTP: {text:?}")))
    }
}
