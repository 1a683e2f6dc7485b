//! The admin socket: one line of JSON in, lines of JSON out. Only the agent's own user can open it.

use std::{
    fs::{self, File},
    io,
    net::IpAddr,
    os::{fd::AsRawFd, unix::fs::PermissionsExt},
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::{UnixListener, UnixStream},
    sync::mpsc,
    time::{sleep, timeout},
};

use super::connections::{ACCEPT_ERROR_PAUSE, Connections};
use crate::{health::Mode, model::Name};

pub const SOCKET: &str = "admin.sock";
const MAX_REQUEST_BYTES: u64 = 4096;
/// For the request to arrive, and for the client to take each line of the answer.
const TIMEOUT: Duration = Duration::from_secs(10);
/// Lines that a slow client may fall behind by.
const BACKLOG: usize = 4096;

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Request {
    Status,
    Services,
    Backends,
    Explain(Name),
    Health(HealthCommand),
    /// Answered with a line for each flow.
    Flows(Filter),
    /// Answered with a line for each decision, until the client hangs up.
    Trace(Filter),
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum HealthCommand {
    Show,
    Switch(Mode),
    Reset,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Filter {
    pub service: Option<Name>,
    pub client: Option<IpAddr>,
    pub backend: Option<IpAddr>,
}

impl Filter {
    pub fn admits(
        &self,
        service: Option<&Name>,
        client: Option<IpAddr>,
        backend: Option<IpAddr>,
    ) -> bool {
        self.service
            .as_ref()
            .is_none_or(|wanted| service == Some(wanted))
            && self.client.is_none_or(|wanted| client == Some(wanted))
            && self.backend.is_none_or(|wanted| backend == Some(wanted))
    }
}

/// A line of the answer.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Line<T> {
    Item(T),
    Error(String),
    /// Tells a whole answer from one that the agent's death cut short.
    End,
}

/// The way back to a client. The answer ends when it is dropped.
pub struct Responder(mpsc::Sender<String>);

impl Responder {
    /// Drops the item if the client has fallen too far behind.
    pub fn send(&self, item: &impl Serialize) {
        let _ = self.0.try_send(encode(&Line::Item(item)));
    }

    /// Waits for the client instead. Only for a blocking thread.
    pub fn send_blocking(&self, item: &impl Serialize) {
        let _ = self.0.blocking_send(encode(&Line::Item(item)));
    }

    pub fn fail(&self, message: String) {
        let _ = self.0.try_send(encode(&Line::<()>::Error(message)));
    }

    pub fn is_gone(&self) -> bool {
        self.0.is_closed()
    }
}

fn encode(line: &impl Serialize) -> String {
    serde_json::to_string(line).unwrap_or_default() + "\n"
}

/// A path to the socket that fits a socket address, however long the folder's own is. It is valid
/// while the file is open.
pub fn socket_path(state_dir: &Path) -> io::Result<(PathBuf, File)> {
    let folder = File::open(state_dir)?;
    Ok((
        format!("/proc/self/fd/{}/{SOCKET}", folder.as_raw_fd()).into(),
        folder,
    ))
}

pub fn spawn(state_dir: &Path, requests: mpsc::Sender<(Request, Responder)>) -> Result<()> {
    let bind = || {
        let (path, _folder) = socket_path(state_dir)?;
        let _ = fs::remove_file(&path);
        let listener = UnixListener::bind(&path)?;
        fs::set_permissions(&path, fs::Permissions::from_mode(0o600))?;
        io::Result::Ok(listener)
    };
    let listener = bind()
        .with_context(|| format!("cannot open the admin socket in {}", state_dir.display()))?;
    tokio::spawn(async move {
        let mut connections = Connections::default();
        loop {
            match listener.accept().await {
                Ok((stream, _)) => {
                    let requests = requests.clone();
                    connections.spawn(async move { _ = converse(stream, requests).await });
                }
                Err(_) => sleep(ACCEPT_ERROR_PAUSE).await,
            }
        }
    });
    Ok(())
}

async fn converse(
    mut stream: UnixStream,
    requests: mpsc::Sender<(Request, Responder)>,
) -> Result<()> {
    // The socket's mode is set only a moment after it appears.
    let user = stream.peer_cred()?.uid();
    anyhow::ensure!(user == 0 || user == nix::unistd::geteuid().as_raw());

    let (reader, mut writer) = stream.split();
    let mut reader = BufReader::new(reader.take(MAX_REQUEST_BYTES));
    let mut request = String::new();
    timeout(TIMEOUT, reader.read_line(&mut request)).await??;
    let (lines, mut answer) = mpsc::channel(BACKLOG);
    match serde_json::from_str(&request) {
        Ok(request) => requests.send((request, Responder(lines))).await?,
        Err(_) => Responder(lines).fail(
            "the agent does not know this request; use the lb-agent that is running".to_owned(),
        ),
    }
    loop {
        let line = tokio::select! {
            biased;
            line = answer.recv() => line,
            // The client has nothing more to say, so this is its leaving.
            _ = reader.read_u8() => return Ok(()),
        };
        let is_last = line.is_none();
        timeout(
            TIMEOUT,
            writer.write_all(line.unwrap_or_else(|| encode(&Line::<()>::End)).as_bytes()),
        )
        .await??;
        if is_last {
            return Ok(());
        }
    }
}
