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

use crate::{cargo, kubelet, shell, tools};

const VERSION: &str = env!("CARGO_PKG_VERSION");
const LICENSES: [&str; 2] = ["LICENSE-APACHE", "LICENSE-MIT"];
/// Every node pulls the image before it has Services, so it is kept small.
const LARGEST_IMAGE: usize = 20_000_000;
/// Before version 2.34, glibc loads these to resolve a name, and `ldd` does not show them.
const RESOLVER: [&str; 3] = ["libnss_files.so.2", "libnss_dns.so.2", "libresolv.so.2"];

pub fn run() -> Result<()> {
    build(&cargo::agent()?)
}

/// Packages `agent` into `target/dist`.
pub fn build(agent: &Path) -> Result<()> {
    let folder = cargo::workspace().join("target/dist");
    shell::step(format_args!("Packaging into {}", folder.display()));
    if folder.exists() {
        fs::remove_dir_all(&folder)?;
    }
    fs::create_dir_all(&folder)?;

    let release = format!("holdfast-{VERSION}-linux-{}", image::architecture()?);
    fs::write(
        folder.join(format!("{release}.tar.gz")),
        tarball(agent, Path::new(&release))?,
    )?;
    fs::write(folder.join(format!("{release}.oci.tar")), image(agent)?)?;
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

fn image(agent: &Path) -> Result<Vec<u8>> {
    let mut files = Archive::default();
    files.program("usr/bin/lb-agent", agent)?;
    for library in libraries(agent)? {
        files.program(&library, &library)?;
    }
    files.file("etc/nsswitch.conf", "hosts: files dns\n");
    for name in LICENSES {
        let path = Path::new("usr/share/licenses/holdfast").join(name);
        files.copy(path, &cargo::workspace().join(name))?;
    }
    let image = Image {
        repository: "localhost/holdfast",
        tag: VERSION,
        files,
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
    ensure!(
        tar.len() <= LARGEST_IMAGE,
        "the image has {} bytes, over the limit of {LARGEST_IMAGE}; is {} a release build?",
        tar.len(),
        agent.display()
    );
    Ok(tar)
}

/// The loader and the shared libraries that `program` needs, where it will look for them.
fn libraries(program: &Path) -> Result<Vec<PathBuf>> {
    // Cargo sets a search path, which the image will not have.
    let listing = shell::read(
        Command::new("ldd")
            .arg(program)
            .env_remove("LD_LIBRARY_PATH"),
    )?;
    ensure!(
        !listing.contains("not found"),
        "{} lacks a library:\n{listing}",
        program.display()
    );
    let words = listing.split_whitespace();
    let mut paths: Vec<_> = words
        .filter(|word| word.starts_with('/'))
        .map(PathBuf::from)
        .collect();
    if let Some(libc) = paths.iter().find(|path| path.ends_with("libc.so.6")) {
        let resolver = RESOLVER.map(|name| libc.with_file_name(name));
        paths.extend(resolver.into_iter().filter(|path| path.exists()));
    }
    Ok(paths)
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
