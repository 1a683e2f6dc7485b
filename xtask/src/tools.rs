//! Pinned tools, and the cache that holds them.
//!
//! Each package is unpacked into `<cache>/<name>-<version>`. The lab finds programs through links
//! in `<cache>/bin`.

use std::os::unix::fs::symlink;
use std::path::{self, Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, fs};

use anyhow::{Context, Result, ensure};

use crate::conda::Package;
use crate::{cargo, shell};

/// What the lab runs.
pub const LAB: &[Package] = &[
    Package {
        name: "etcd",
        version: "3.4.16",
        platform: "linux-64",
        build: "ha8f183a_0.tar.bz2",
        sha256: "0ecaf7feef2caa0eb0d9f7fb5054c40a54d269167020ec870f8697617361e8a4",
        keep: &["bin/etcd"],
    },
    Package {
        name: "kubernetes-server",
        version: "1.34.3",
        platform: "linux-64",
        build: "h6950dcc_0.conda",
        sha256: "631a0431adb3dde7c9599b4dc0f8b8b2c53d2c7bb3b1dc558f66adef0024c907",
        keep: &["bin"],
    },
    Package {
        name: "kubernetes-node",
        version: "1.34.3",
        platform: "linux-64",
        build: "h6950dcc_0.conda",
        sha256: "d1f62e267993e810823d9feecd9937b0295115d285a703e345630a9df4131c16",
        keep: &["bin"],
    },
    Package {
        name: "coredns",
        version: "1.8.4",
        platform: "linux-64",
        build: "ha8f183a_0.tar.bz2",
        sha256: "c08a38880c25d4e5ac2be81f308530d3be55a25b7ee6cbeea67552a449273c7e",
        keep: &["bin"],
    },
];

/// The version is that of `rust-toolchain.toml`.
const RUST_SOURCE: Package = Package {
    name: "rust-src",
    version: "1.95.0",
    platform: "noarch",
    build: "unix_1.conda",
    sha256: "a7b1e29ef7ed01394b4df8a74dc26a75b51107cad1a9a3140b784ae12e78c97e",
    keep: &["lib"],
};
const LIBRARY: &str = "lib/rustlib/src/rust/library";

pub fn cache() -> Result<PathBuf> {
    let var = |name| env::var_os(name).map(PathBuf::from);
    let cache = var("HOLDFAST_CACHE")
        .or_else(|| Some(var("XDG_CACHE_HOME")?.join("holdfast")))
        .or_else(|| Some(var("HOME")?.join(".cache/holdfast")))
        .context("set HOLDFAST_CACHE or HOME")?;
    Ok(path::absolute(cache)?)
}

/// Fetches those of `packages` that the cache lacks, and links their programs.
pub fn install(packages: &[Package]) -> Result<()> {
    ensure!(
        env::consts::ARCH == "x86_64",
        "the lab's tools are pinned for x86-64 only"
    );
    for package in packages {
        for program in fs::read_dir(fetch(package)?.join("bin"))? {
            link(&program?.path())?;
        }
    }
    Ok(())
}

/// Puts a program where the lab looks for it.
pub fn link(program: &Path) -> Result<()> {
    let links = cache()?.join("bin");
    fs::create_dir_all(&links).with_context(|| format!("cannot make {}", links.display()))?;
    let link = links.join(program.file_name().context("a program has a name")?);
    if fs::read_link(&link).is_ok_and(|target| target != program) {
        fs::remove_file(&link)?;
    }
    if !link.is_symlink() {
        symlink(program, link)?;
    }
    Ok(())
}

/// Makes the source of `core` available, since the kernel programs compile it. Returns where it
/// is, unless it is in the toolchain.
pub fn rust_source() -> Result<Option<PathBuf>> {
    let sysroot = shell::read(
        Command::new("rustc")
            .current_dir(cargo::workspace())
            .arg("--print=sysroot"),
    )?;
    let in_toolchain = || Path::new(sysroot.trim()).join(LIBRARY).exists();
    if !in_toolchain() && !folder(&RUST_SOURCE)?.exists() {
        shell::step("Asking rustup for rust-src");
        let mut rustup = Command::new("rustup");
        rustup
            .current_dir(cargo::workspace())
            .args(["component", "add", "rust-src"]);
        if shell::run(rustup.stderr(Stdio::null())).is_err() {
            eprintln!("    rustup cannot supply it");
        }
    }
    if in_toolchain() {
        return Ok(None);
    }
    Ok(Some(fetch(&RUST_SOURCE)?.join(LIBRARY)))
}

fn folder(package: &Package) -> Result<PathBuf> {
    Ok(cache()?.join(format!("{}-{}", package.name, package.version)))
}

/// The folder of a package, which is downloaded if the cache lacks it.
pub fn fetch(package: &Package) -> Result<PathBuf> {
    let folder = folder(package)?;
    if !folder.exists() {
        shell::step(format_args!(
            "Fetching {} {}",
            package.name, package.version
        ));
        package
            .unpack_to(&folder)
            .with_context(|| format!("cannot fetch {}", package.name))?;
    }
    Ok(folder)
}
