//! Running a command in an agent's container.

use anyhow::{Context, Result, anyhow, bail};
use k8s_openapi::api::core::v1::Pod;
use kube::{Api, Client, api::AttachParams};
use tokio::io::{AsyncRead, AsyncReadExt};

use crate::agents::Agent;

/// `backends` prints about 400 bytes for each.
const MAX_BYTES: u64 = 256 << 20;
const PIPE_BYTES: usize = 64 << 10;

/// Returns what it printed. `doctor` prints its findings and then fails, so a command that has
/// printed something counts as having answered.
pub async fn run(client: &Client, agent: &Agent, command: &[String]) -> Result<Vec<u8>> {
    let pods = Api::<Pod>::namespaced(client.clone(), &agent.namespace);
    let params = AttachParams::default()
        .container(&agent.container)
        .max_stdout_buf_size(PIPE_BYTES);
    let process = pods.exec(&agent.pod, command, &params).await;
    let mut process = process.map_err(describe)?;
    let status = process.take_status().context("the command has no status")?;
    let (output, errors) = tokio::try_join!(read(process.stdout()), read(process.stderr()))?;
    if !output.is_empty() {
        return Ok(output);
    }
    let errors = String::from_utf8_lossy(&errors);
    if let Some(last) = errors.lines().last() {
        bail!("{}", last.trim_start_matches("error: "));
    }
    let message = status.await.and_then(|status| status.message);
    bail!(message.unwrap_or_else(|| "the connection broke off".to_owned()))
}

async fn read(stream: Option<impl AsyncRead + Unpin>) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let mut stream = stream.context("the command has no output")?.take(MAX_BYTES);
    stream.read_to_end(&mut bytes).await?;
    Ok(bytes)
}

/// The apiserver's own message, without the dump of its `Status` that kube-rs adds.
pub fn describe(error: kube::Error) -> anyhow::Error {
    match error {
        kube::Error::Api(status) => anyhow!(status.message),
        error => error.into(),
    }
}
