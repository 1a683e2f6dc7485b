//! Running a command in an agent's container.

use anyhow::{Context, Result, anyhow};
use k8s_openapi::api::core::v1::Pod;
use kube::{Api, Client, api::AttachParams};
use tokio::io::{AsyncRead, AsyncReadExt};

use crate::{agents::Agent, error::describe};

/// `backends` prints about 400 bytes for each.
const MAX_BYTES: u64 = 256 << 20;
const PIPE_BYTES: usize = 64 << 10;

/// What a command has printed. `doctor` prints its findings and then fails, so both can be there.
pub struct Output {
    pub bytes: Vec<u8>,
    pub failure: Option<String>,
}

pub async fn run(client: &Client, agent: &Agent, command: &[String]) -> Result<Output> {
    let pods = Api::<Pod>::namespaced(client.clone(), &agent.namespace);
    let params = AttachParams::default()
        .container(&agent.container)
        .max_stdout_buf_size(PIPE_BYTES);
    let process = pods.exec(&agent.pod, command, &params).await;
    // Without the pod's name, the same refusal on many nodes is one error.
    let anonymous = |error| anyhow!(describe(error).to_string().replace(&agent.pod, "POD"));
    let mut process = process.map_err(anonymous)?;
    let status = process.take_status().context("the command has no status")?;
    let (bytes, errors) = tokio::try_join!(read(process.stdout()), read(process.stderr()))?;

    let errors = String::from_utf8_lossy(&errors);
    let own = errors.lines().find_map(|line| line.strip_prefix("error: "));
    let failure = match (own, status.await) {
        (Some(own), _) => Some(own.to_owned()),
        (None, Some(status)) => status.message,
        (None, None) => Some("the connection broke off".to_owned()),
    };
    Ok(Output { bytes, failure })
}

async fn read(stream: Option<impl AsyncRead + Unpin>) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let mut stream = stream.context("the command has no output")?.take(MAX_BYTES);
    stream.read_to_end(&mut bytes).await?;
    Ok(bytes)
}
