use std::{
    fs::File,
    io::{self, Write},
    os::unix::fs::OpenOptionsExt,
    path::PathBuf,
    time::SystemTime,
};

use anyhow::{Context, Result};
use clap::Args;
use flate2::{Compression, write::GzEncoder};
use serde::Serialize;

use super::{StateDir, client::Node, doctor::KUBE_PROXY};
use crate::{
    datapath::{PinOptions, Remains, inspect},
    doctor,
    serve::admin::Filter,
    source::snapshot::Store,
};

const FOLDER: &str = "holdfast-bundle";

/// Write one archive of this node's state for a bug report
///
/// It holds names and addresses, those of clients too, but no credentials. It works with or without
/// a running agent, and a part that cannot be read is replaced by the reason.
#[derive(Args)]
#[command(after_help = "Examples:
  lb-agent bundle node.tar.gz
  kubectl -n kube-system exec POD -- lb-agent bundle - > node.tar.gz")]
pub struct Bundle {
    /// The archive, which must not exist yet, or - for standard output
    #[arg(value_name = "FILE", default_value = "holdfast-bundle.tar.gz")]
    file: PathBuf,
    #[command(flatten)]
    state: StateDir,
    #[command(flatten)]
    pins: PinOptions,
    /// The cgroup v2 folder that holds all the node's processes [default: where cgroup2 is mounted]
    #[arg(long, env = "HOLDFAST_CGROUP_ROOT", value_name = "DIR")]
    cgroup_root: Option<PathBuf>,
}

type Part = (String, Result<String>);

impl Bundle {
    pub async fn execute(self) -> Result<()> {
        let shown = self.file.display().to_string();
        let output: Box<dyn Write> = if shown == "-" {
            Box::new(io::stdout())
        } else {
            let file = File::options()
                .write(true)
                .create_new(true)
                .mode(0o600)
                .open(&self.file);
            Box::new(file.with_context(|| format!("cannot create {shown}"))?)
        };
        let mut archive = tar::Builder::new(GzEncoder::new(output, Compression::default()));
        for (name, contents) in self.parts().await {
            let (name, text) = match contents {
                Ok(text) => (name, text),
                Err(error) => {
                    eprintln!("warning: the bundle lacks {name}: {error:#}");
                    (format!("{name}.error"), format!("{error:#}\n"))
                }
            };
            let mut header = tar::Header::new_gnu();
            header.set_size(text.len() as u64);
            header.set_mode(0o600);
            header.set_mtime(SystemTime::UNIX_EPOCH.elapsed()?.as_secs());
            archive.append_data(&mut header, format!("{FOLDER}/{name}"), text.as_bytes())?;
        }
        archive.into_inner()?.finish()?.flush()?;
        if shown != "-" {
            eprintln!("wrote {shown}");
        }
        Ok(())
    }

    async fn parts(self) -> Vec<Part> {
        let (state_dir, bpffs) = (self.state.state_dir.clone(), self.pins.bpffs.clone());
        let findings =
            doctor::examine(&bpffs, self.cgroup_root.as_deref(), &state_dir, KUBE_PROXY).await;
        let node = Node {
            state: self.state,
            pins: self.pins,
        };
        let status = node.status().map(|mut status| {
            // These quote a URL and a credential plugin, either of which may show a secret.
            let source = &mut status.source;
            source.location = source
                .location
                .rsplit('@')
                .next()
                .unwrap_or_default()
                .to_owned();
            source.error = source.error.take().map(|_| "(left out)".to_owned());
            status
        });
        let kernel = std::fs::read_to_string("/proc/version").unwrap_or_default();
        let (version, processor) = (env!("CARGO_PKG_VERSION"), std::env::consts::ARCH);
        let parts = [
            (
                "versions.txt",
                Ok(format!("lb-agent {version} for {processor}\n{kernel}")),
            ),
            ("status.json", json(status)),
            ("services.json", json(node.frontends())),
            ("backends.json", json(node.backends())),
            ("flows.json", json(node.flows(Filter::default()))),
            ("doctor.json", json(Ok(findings))),
            ("snapshot.json", json(Store::new(&state_dir).peek())),
        ];
        let parts = parts.into_iter().chain(inspect::network_listings().await);
        let mut parts = Vec::from_iter(parts.map(|(name, text)| (name.to_owned(), text)));
        match Remains::open(&bpffs) {
            Ok(remains) => parts.extend(
                (remains.dumps())
                    .map(|(map, text)| (format!("maps/{map}.txt"), text.map_err(Into::into))),
            ),
            Err(error) => parts.push(("maps".to_owned(), Err(error))),
        }
        parts
    }
}

fn json(value: Result<impl Serialize>) -> Result<String> {
    Ok(serde_json::to_string_pretty(&value?)? + "\n")
}
