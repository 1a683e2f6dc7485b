//! OCI images of one layer, made with no container engine.

use std::env;

use anyhow::{Result, bail};
use ring::digest::{SHA256, digest};
use serde_json::{Value, json};

use super::archive::{Archive, gzip};

const INDEX: &str = "application/vnd.oci.image.index.v1+json";
const MANIFEST: &str = "application/vnd.oci.image.manifest.v1+json";
const CONFIG: &str = "application/vnd.oci.image.config.v1+json";
const LAYER: &str = "application/vnd.oci.image.layer.v1.tar+gzip";

pub struct Image {
    pub repository: &'static str,
    pub tag: &'static str,
    pub files: Archive,
    /// What the runtime is told: `Entrypoint`, `Env` and so on.
    pub config: Value,
}

impl Image {
    /// An OCI layout in a tar archive.
    pub fn to_tar(&self) -> Result<Vec<u8>> {
        let mut layout = Archive::default();
        let files = self.files.to_tar()?;
        let layer = add_blob(&mut layout, LAYER, gzip(&files)?);
        let config = json!({
            "os": "linux",
            "architecture": architecture()?,
            "config": self.config,
            "rootfs": { "type": "layers", "diff_ids": [format!("sha256:{}", sha256(&files))] },
        });
        let config = add_blob(&mut layout, CONFIG, config.to_string().into());
        let manifest = json!({
            "schemaVersion": 2,
            "mediaType": MANIFEST,
            "config": config,
            "layers": [layer],
        });
        let mut manifest = add_blob(&mut layout, MANIFEST, manifest.to_string().into());
        manifest["annotations"] = json!({
            "org.opencontainers.image.ref.name": self.tag,
            "io.containerd.image.name": format!("{}:{}", self.repository, self.tag),
        });
        let index = json!({ "schemaVersion": 2, "mediaType": INDEX, "manifests": [manifest] });
        layout.file("index.json", index.to_string());
        layout.file("oci-layout", r#"{"imageLayoutVersion":"1.0.0"}"#);
        layout.to_tar()
    }
}

/// Returns the blob's descriptor.
fn add_blob(layout: &mut Archive, media_type: &str, blob: Vec<u8>) -> Value {
    let (hash, size) = (sha256(&blob), blob.len());
    layout.file(format!("blobs/sha256/{hash}"), blob);
    json!({ "mediaType": media_type, "digest": format!("sha256:{hash}"), "size": size })
}

pub(super) fn sha256(bytes: &[u8]) -> String {
    let hash = digest(&SHA256, bytes);
    let pairs = hash.as_ref().iter().map(|byte| format!("{byte:02x}"));
    pairs.collect()
}

/// This machine's architecture, by the name that images use.
pub(super) fn architecture() -> Result<&'static str> {
    match env::consts::ARCH {
        "x86_64" => Ok("amd64"),
        "aarch64" => Ok("arm64"),
        other => bail!("there is no package for {other}"),
    }
}
