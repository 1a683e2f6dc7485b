//! Debian packages, unpacked into the tool cache. Installing them would start their services.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use tempfile::TempDir;

use crate::architecture::Architecture;
use crate::shell::{self, as_root, is_installed};
use crate::tools;

/// Unpacks `packages`, without their dependencies, into the cache's folder `debian-<name>`, unless
/// that exists. apt checks them against the distribution's signed lists.
pub fn unpack(name: &str, packages: &[&str]) -> Result<PathBuf> {
    let cache = tools::cache()?;
    let folder = folder(name)?;
    if folder.exists() {
        return Ok(folder);
    }
    let list = packages.join(", ");
    ensure!(
        is_installed("apt-get"),
        "the lab takes {list} from Debian or Ubuntu, and this machine has no apt-get"
    );
    shell::step(format_args!("Fetching {list}"));

    fs::create_dir_all(&cache)?;
    let draft = tempfile::tempdir_in(&cache)?;
    if download(packages, draft.path(), Stdio::null()).is_err() {
        // The package lists are missing, or name versions that have been withdrawn.
        shell::run(as_root("apt-get", &[]).args(["update", "-qq"]))?;
        download(packages, draft.path(), Stdio::inherit())
            .with_context(|| format!("cannot fetch {list}"))?;
    }
    extract(draft.path(), &folder)?;
    Ok(folder)
}

/// Makes `folder`, whole or not at all, from the packages in `downloads`.
fn extract(downloads: &Path, folder: &Path) -> Result<()> {
    let files: Vec<_> = fs::read_dir(downloads)?.collect::<Result<_, _>>()?;
    let unpacked = downloads.join("unpacked");
    for file in files.iter().map(fs::DirEntry::path) {
        if file.extension().is_some_and(|extension| extension == "deb") {
            shell::run(Command::new("dpkg").arg("-x").arg(file).arg(&unpacked))?;
        }
    }
    Ok(fs::rename(unpacked, folder)?)
}

/// apt as on a machine that has nothing installed. It keeps its lists apart from this machine's.
pub struct BareMachine {
    state: TempDir,
    architecture: Architecture,
}

impl BareMachine {
    pub fn new(architecture: Architecture) -> Result<Self> {
        fs::create_dir_all(tools::cache()?)?;
        let state = tempfile::tempdir_in(tools::cache()?)?;
        fs::create_dir_all(state.path().join("lists/partial"))?;
        fs::create_dir_all(state.path().join("archives/partial"))?;
        fs::write(state.path().join("status"), "")?;
        let machine = Self {
            state,
            architecture,
        };
        shell::run(machine.apt("apt-get").args(["update", "-qq"]))?;
        Ok(machine)
    }

    pub fn names_starting_with(&self, prefix: &str) -> Result<String> {
        shell::read(self.apt("apt-cache").args(["pkgnames", prefix]))
    }

    /// Unpacks one package alone.
    pub fn unpack(self, package: &str, folder: &Path) -> Result<()> {
        shell::run(self.apt("apt-get").args(["download", "-qq", package]))?;
        extract(self.state.path(), folder)
    }

    /// Unpacks packages with all that they depend on.
    pub fn unpack_with_dependencies(self, packages: &[&str], folder: &Path) -> Result<()> {
        let install = [
            "install",
            "-qq",
            "--download-only",
            "--no-install-recommends",
        ];
        shell::run(self.apt("apt-get").args(install).args(packages))?;
        extract(&self.state.path().join("archives"), folder)
    }

    fn apt(&self, program: &str) -> Command {
        let (state, architecture) = (self.state.path().display(), self.architecture.name());
        let mut apt = Command::new(program);
        for option in [
            format!("Dir::State={state}"),
            format!("Dir::State::status={state}/status"),
            format!("Dir::Cache={state}"),
            format!("APT::Architecture={architecture}"),
            format!("APT::Architectures={architecture}"),
        ] {
            apt.arg("-o").arg(option);
        }
        apt.current_dir(self.state.path());
        apt
    }
}

pub fn folder(name: &str) -> Result<PathBuf> {
    Ok(tools::cache()?.join(format!("debian-{name}")))
}

fn download(packages: &[&str], folder: &Path, errors: Stdio) -> Result<()> {
    let mut apt_get = Command::new("apt-get");
    apt_get.args(["download", "-qq"]).args(packages);
    shell::run(apt_get.current_dir(folder).stderr(errors))
}
