//! What a lab with real kubelets needs beyond the others.

use std::fs;
use std::path::Path;

use anyhow::{Result, bail};
use serde_json::json;

use crate::architecture::Architecture;
use crate::conda::Package;
use crate::dist::{Archive, Image};
use crate::{debian, tools};

pub const HELM: Package = Package {
    name: "kubernetes-helm",
    version: "4.2.0",
    platform: "linux-64",
    build: "h519d9b9_0.conda",
    sha256: "3ffe57d53a8e727ac8c896efad0c2cd334bda2aa9d79332a0b63beccbbff693b",
    keep: &["bin"],
};

const KUBECTL: Package = Package {
    name: "kubernetes-client",
    version: "1.34.3",
    platform: "linux-64",
    build: "h6950dcc_0.conda",
    sha256: "1d64241b9bc5bd6513094543b98e19ce80918b9df392cee6e001aebaafadcc8e",
    keep: &["bin"],
};

const CNI_PLUGINS: Package = Package {
    name: "cni-plugins",
    version: "1.3.0",
    platform: "linux-64",
    build: "ha8f183a_0.conda",
    sha256: "0bc7985c802700112d0e6de90bebf300518a7bf68d2767b5654ce7f90bc98245",
    keep: &["lib/cni/bridge", "lib/cni/host-local", "lib/cni/loopback"],
};

/// Programs, each with the Debian packages that may have it: releases differ.
const FROM_DEBIAN: &[(&str, &[&str])] = &[
    ("containerd", &["containerd"]),
    ("containerd-shim-runc-v2", &["containerd"]),
    ("ctr", &["containerd"]),
    ("runc", &["runc"]),
    ("busybox", &["busybox-static"]),
    ("prometheus", &["prometheus"]),
    ("promtool", &["prometheus", "promtool"]),
];

pub fn prepare() -> Result<()> {
    tools::install(&[HELM, KUBECTL])?;
    let plugins = tools::fetch(&CNI_PLUGINS)?;
    for plugin in CNI_PLUGINS.keep {
        tools::link(&plugins.join(plugin))?;
    }
    for (program, packages) in FROM_DEBIAN {
        link_from_debian(program, packages)?;
    }
    make_pod_image()
}

/// The image of the lab's pod sandboxes and workloads. A pod that mounts the node's `/usr` can run
/// its programs too.
fn make_pod_image() -> Result<()> {
    let cache = tools::cache()?;
    let mut files = Archive::default();
    files.program("bin/busybox", &cache.join("bin/busybox"))?;
    files.link("lib", "usr/lib");
    files.link("lib64", "usr/lib64");
    let image = Image {
        repository: "localhost/busybox",
        tag: "lab",
        layers: vec![(Architecture::native(), files)],
        config: json!({ "Cmd": ["busybox", "sleep", "1d"], "Env": ["PATH=/bin:/usr/bin"] }),
    };
    let path = cache.join("busybox.oci.tar");
    fs::write(&path, image.to_tar()?)?;
    tools::link(&path)
}

pub fn link_from_debian(program: &str, packages: &[&str]) -> Result<()> {
    let find = |root: &Path| {
        let places = ["usr/bin", "usr/sbin", "bin"].map(|bin| root.join(bin).join(program));
        places.into_iter().find(|path| path.is_file())
    };
    for package in packages {
        if let Some(path) = find(&debian::unpack(package, &[package])?) {
            return tools::link(&path);
        }
    }
    bail!("{program} is not in {}", packages.join(" or "))
}
