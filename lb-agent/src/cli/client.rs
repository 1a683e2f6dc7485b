//! Asking the running agent, through its admin socket.

use std::{
    io::{BufRead, BufReader, ErrorKind, Write},
    net::IpAddr,
    os::unix::net::UnixStream,
    time::Duration,
};

use anyhow::{Context, Result, anyhow, bail};
use clap::Args;
use serde::de::DeserializeOwned;

use super::{StateDir, output::Output, service_name};
use crate::{
    model::Name,
    serve::admin::{self, Filter, Line, Request},
};

const TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Args)]
pub struct Client {
    #[command(flatten)]
    pub output: Output,
    #[command(flatten)]
    state: StateDir,
}

#[derive(Args)]
pub struct FilterFlags {
    /// Only this Service
    #[arg(long, env = "HOLDFAST_SERVICE", value_name = "NS/NAME", value_parser = service_name)]
    service: Option<Name>,
    /// Only this client
    #[arg(long, env = "HOLDFAST_CLIENT", value_name = "IP")]
    client: Option<IpAddr>,
    /// Only this backend
    #[arg(long, env = "HOLDFAST_BACKEND", value_name = "IP")]
    backend: Option<IpAddr>,
}

impl From<FilterFlags> for Filter {
    fn from(
        FilterFlags {
            service,
            client,
            backend,
        }: FilterFlags,
    ) -> Self {
        Self {
            service,
            client,
            backend,
        }
    }
}

impl Client {
    pub fn ask<T: DeserializeOwned>(&self, request: &Request) -> Result<T> {
        self.stream(request)?
            .next()
            .context("the agent gave no answer")?
    }

    /// The items of an answer, as they come.
    pub fn stream<T: DeserializeOwned>(
        &self,
        request: &Request,
    ) -> Result<impl Iterator<Item = Result<T>> + use<T>> {
        let mut stream = self.connect()?;
        stream.set_read_timeout((!matches!(request, Request::Trace(_))).then_some(TIMEOUT))?;
        stream
            .write_all((serde_json::to_string(request)? + "\n").as_bytes())
            .map_err(|error| anyhow!("cannot reach the agent: {error}"))?;
        let mut lines = BufReader::new(stream).lines();
        let mut next = move || {
            let line = lines
                .next()
                .context("the agent has stopped")?
                .context("the agent does not answer")?;
            match serde_json::from_str(&line)
                .context("cannot read the agent's answer; use the lb-agent that is running")?
            {
                Line::Item(item) => Ok(Some(item)),
                Line::End => Ok(None),
                Line::Error(message) => bail!(message),
            }
        };
        Ok(std::iter::from_fn(move || next().transpose()))
    }

    fn connect(&self) -> Result<UnixStream> {
        let folder = &self.state.state_dir;
        admin::socket_path(folder)
            .and_then(|(path, _folder)| UnixStream::connect(path))
            .map_err(|error| {
                let cure = if error.kind() == ErrorKind::PermissionDenied {
                    "run this as root"
                } else {
                    "start it, or check --state-dir"
                };
                anyhow!(
                    "no agent answers on {}: {error}; {cure}",
                    folder.join(admin::SOCKET).display()
                )
            })
    }
}
