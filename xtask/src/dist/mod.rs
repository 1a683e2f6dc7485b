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
use crate::cargo::Artifact;
use crate::{cargo, kubelet, shell, tools};

const VERSION: &str = env!("CARGO_PKG_VERSION");
const PLUGIN: &str = "kubectl-holdfast";
const LICENSES: [&str; 2] = ["LICENSE-APACHE", "LICENSE-MIT"];
/// Every node pulls the image before it has Services, so it is kept small.
const LARGEST_IMAGE: usize = 20_000_000;

/// What is shipped for one architecture.
pub struct Programs {
    pub architecture: Architecture,
    pub agent: PathBuf,
    pub plugin: PathBuf,
}

impl Programs {
    pub fn among(artifacts: &[Artifact], architecture: Architecture) -> Result<Self> {
        Ok(Self {
            architecture,
            agent: cargo::find(artifacts, "lb-agent")?,
            plugin: cargo::find(artifacts, PLUGIN)?,
        })
    }
}

pub fn run() -> Result<()> {
    let programs = |architecture| Programs::among(&cargo::programs(architecture)?, architecture);
    let all: Result<Vec<_>> = Architecture::ALL.into_iter().map(programs).collect();
    build(&all?)
}

/// Packages the programs into `target/dist`.
pub fn build(all: &[Programs]) -> Result<()> {
    let folder = cargo::workspace().join("target/dist");
    shell::step(format_args!("Packaging into {}", folder.display()));
    if folder.exists() {
        fs::remove_dir_all(&folder)?;
    }
    fs::create_dir_all(&folder)?;

    for programs in all {
        let suffix = format!("{VERSION}-linux-{}", programs.architecture.name());
        let release = format!("holdfast-{suffix}");
        let path = |extension| folder.join(format!("{release}.{extension}"));
        fs::write(
            path("tar.gz"),
            tarball(&programs.agent, Path::new(&release))?,
        )?;
        fs::write(path("oci.tar"), image(std::slice::from_ref(programs))?)?;
        let path = folder.join(format!("{PLUGIN}-{suffix}.tar.gz"));
        fs::write(path, plugin_tarball(&programs.plugin)?)?;
    }
    if all.len() > 1 {
        fs::write(
            folder.join(format!("holdfast-{VERSION}.oci.tar")),
            image(all)?,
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

/// It has no top folder, so that the plugin can be unpacked straight into one on the `PATH`.
fn plugin_tarball(plugin: &Path) -> Result<Vec<u8>> {
    let mut files = Archive::default();
    files.program(PLUGIN, plugin)?;
    for name in LICENSES {
        files.copy(name, &cargo::workspace().join(name))?;
    }
    archive::gzip(&files.to_tar()?)
}

fn layer(programs: &Programs) -> Result<(Architecture, Archive)> {
    let mut files = Archive::default();
    files.program("usr/bin/lb-agent", &programs.agent)?;
    for name in LICENSES {
        let path = Path::new("usr/share/licenses/holdfast").join(name);
        files.copy(path, &cargo::workspace().join(name))?;
    }
    Ok((programs.architecture, files))
}

fn image(all: &[Programs]) -> Result<Vec<u8>> {
    let image = Image {
        repository: "localhost/holdfast",
        tag: VERSION,
        layers: all.iter().map(layer).collect::<Result<_>>()?,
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
    let size = tar.len() / all.len();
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
