//! `cargo xtask dist`

mod archive;
mod image;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::json;

pub use archive::Archive;
pub use image::Image;

use crate::architecture::Architecture;
use crate::{cargo, kubelet, shell, tools};

const VERSION: &str = env!("CARGO_PKG_VERSION");
const LICENSES: [&str; 2] = ["LICENSE-APACHE", "LICENSE-MIT"];
/// Every node pulls the image before it has Services, so it is kept small.
const LARGEST_IMAGE: usize = 20_000_000;

/// An agent, and what it runs on.
type Agent = (Architecture, PathBuf);

pub fn run() -> Result<()> {
    let agent = |architecture| {
        let programs = cargo::programs(architecture)?;
        Ok((architecture, cargo::find(&programs, "lb-agent")?))
    };
    let agents: Result<Vec<_>> = Architecture::ALL.into_iter().map(agent).collect();
    build(&agents?)
}

/// Packages the agents into `target/dist`.
pub fn build(agents: &[Agent]) -> Result<()> {
    let folder = cargo::workspace().join("target/dist");
    shell::step(format_args!("Packaging into {}", folder.display()));
    if folder.exists() {
        fs::remove_dir_all(&folder)?;
    }
    fs::create_dir_all(&folder)?;

    for agent @ (architecture, program) in agents {
        let release = format!("holdfast-{VERSION}-linux-{}", architecture.name());
        let path = |extension| folder.join(format!("{release}.{extension}"));
        fs::write(path("tar.gz"), tarball(program, Path::new(&release))?)?;
        fs::write(path("oci.tar"), image(std::slice::from_ref(agent))?)?;
    }
    if agents.len() > 1 {
        fs::write(
            folder.join(format!("holdfast-{VERSION}.oci.tar")),
            image(agents)?,
        )?;
    }
    package_chart(&folder)?;
    write_checksums(&folder)
}

fn tarball(agent: &Path, top: &Path) -> Result<Vec<u8>> {
    let mut files = Archive::default();
    files.program(top.join("lb-agent"), agent)?;
    for name in LICENSES {
        files.copy(top.join(name), &cargo::workspace().join(name))?;
    }
    for name in ["holdfast.service", "static-pod.yaml"] {
        files.copy(top.join(name), &cargo::workspace().join("helm").join(name))?;
    }
    archive::gzip(&files.to_tar()?)
}

fn layer((architecture, agent): &Agent) -> Result<(Architecture, Archive)> {
    let mut files = Archive::default();
    files.program("usr/bin/lb-agent", agent)?;
    for name in LICENSES {
        let path = Path::new("usr/share/licenses/holdfast").join(name);
        files.copy(path, &cargo::workspace().join(name))?;
    }
    Ok((*architecture, files))
}

fn image(agents: &[Agent]) -> Result<Vec<u8>> {
    let image = Image {
        repository: "localhost/holdfast",
        tag: VERSION,
        layers: agents.iter().map(layer).collect::<Result<_>>()?,
        config: json!({
            "Entrypoint": ["lb-agent"],
            "Cmd": ["run"],
            "Env": ["PATH=/usr/bin"],
            "Labels": {
                "org.opencontainers.image.title": "Holdfast",
                "org.opencontainers.image.version": VERSION,
            },
        }),
    };
    let tar = image.to_tar()?;
    let size = tar.len() / agents.len();
    ensure!(
        size <= LARGEST_IMAGE,
        "the image has {size} bytes, over the limit of {LARGEST_IMAGE}; is the agent a release build?"
    );
    Ok(tar)
}

fn package_chart(folder: &Path) -> Result<()> {
    let mut helm = Command::new(tools::fetch(&kubelet::HELM)?.join("bin/helm"));
    helm.args(["package", "--version", VERSION, "--app-version", VERSION])
        .arg(cargo::workspace().join("helm/holdfast"))
        .arg("--destination")
        .arg(folder);
    shell::read(&mut helm).map(drop)
}

fn write_checksums(folder: &Path) -> Result<()> {
    let mut entries: Vec<_> = fs::read_dir(folder)?.collect::<Result<_, _>>()?;
    entries.sort_by_key(fs::DirEntry::file_name);
    let mut sums = String::new();
    for entry in entries {
        let (name, bytes) = (entry.file_name(), fs::read(entry.path())?);
        eprintln!("    {:>6} kB  {}", bytes.len() / 1000, name.display());
        sums += &format!("{}  {}\n", image::sha256(&bytes), name.display());
    }
    fs::write(folder.join("SHA256SUMS"), sums).context("cannot write the checksums")
}
