//! Debian packages, unpacked into the tool cache. Installing them would start their services.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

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
    let archives: Vec<_> = fs::read_dir(draft.path())?.collect::<Result<_, _>>()?;
    let unpacked = draft.path().join("unpacked");
    for archive in archives {
        let mut dpkg = Command::new("dpkg");
        shell::run(dpkg.arg("-x").arg(archive.path()).arg(&unpacked))?;
    }
    fs::rename(unpacked, &folder)?;
    Ok(folder)
}

pub fn folder(name: &str) -> Result<PathBuf> {
    Ok(tools::cache()?.join(format!("debian-{name}")))
}

fn download(packages: &[&str], folder: &Path, errors: Stdio) -> Result<()> {
    let mut apt_get = Command::new("apt-get");
    apt_get.args(["download", "-qq"]).args(packages);
    shell::run(apt_get.current_dir(folder).stderr(errors))
}
