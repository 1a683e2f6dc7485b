//! Asking the running agent through its admin socket, or else reading what it has left.

use std::{
    io::{self, BufRead, BufReader, ErrorKind, Write},
    net::IpAddr,
    os::unix::net::UnixStream,
    time::Duration,
};

use anyhow::{Context, Result, anyhow, bail};
use clap::Args;
use serde::de::DeserializeOwned;

use super::{StateDir, output::Output, service_name};
use crate::{
    aftermath::{Aftermath, NOTICE},
    datapath::PinOptions,
    model::Name,
    serve::admin::{self, Filter, Line, Request},
    view,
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

/// For the questions that have an answer even if no agent runs.
#[derive(Args)]
pub struct Node {
    #[command(flatten)]
    pub state: StateDir,
    #[command(flatten)]
    pub pins: PinOptions,
}

impl Node {
    pub fn status(&self) -> Result<view::Status> {
        match self.aftermath() {
            Some(aftermath) => aftermath.status(),
            None => self.state.ask(&Request::Status),
        }
    }

    pub fn frontends(&self) -> Result<Vec<view::Frontend>> {
        match self.noted_aftermath() {
            Some(aftermath) => Ok(aftermath.frontends()),
            None => self.state.ask(&Request::Services),
        }
    }

    pub fn backends(&self) -> Result<Vec<view::Backend>> {
        match self.noted_aftermath() {
            Some(aftermath) => Ok(aftermath.backends()),
            None => self.state.ask(&Request::Backends),
        }
    }

    pub fn flows(&self, filter: Filter) -> Result<Vec<view::Flow>> {
        match self.noted_aftermath() {
            Some(aftermath) => aftermath.flows(&filter),
            None => self.state.stream(&Request::Flows(filter))?.collect(),
        }
    }

    /// For an answer that has no place to say so itself.
    fn noted_aftermath(&self) -> Option<Aftermath> {
        self.aftermath().inspect(|_| eprintln!("warning: {NOTICE}"))
    }

    /// `None` if an agent listens. So it is if there are no pins either, which asking then reports.
    fn aftermath(&self) -> Option<Aftermath> {
        let error = self.state.open_socket().err()?;
        let is_gone = matches!(
            error.kind(),
            ErrorKind::NotFound | ErrorKind::ConnectionRefused
        );
        is_gone.then(|| Aftermath::read(&self.pins.bpffs, &self.state.state_dir).ok())?
    }
}

impl Client {
    pub fn ask<T: DeserializeOwned>(&self, request: &Request) -> Result<T> {
        self.state.ask(request)
    }

    pub fn stream<T: DeserializeOwned>(
        &self,
        request: &Request,
    ) -> Result<impl Iterator<Item = Result<T>> + use<T>> {
        self.state.stream(request)
    }
}

impl StateDir {
    fn ask<T: DeserializeOwned>(&self, request: &Request) -> Result<T> {
        self.stream(request)?
            .next()
            .context("the agent gave no answer")?
    }

    /// The items of an answer, as they come.
    fn stream<T: DeserializeOwned>(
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

    fn open_socket(&self) -> io::Result<UnixStream> {
        admin::socket_path(&self.state_dir).and_then(|(path, _folder)| UnixStream::connect(path))
    }

    fn connect(&self) -> Result<UnixStream> {
        let folder = &self.state_dir;
        self.open_socket().map_err(|error| {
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
