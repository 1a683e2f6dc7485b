//! OCI images of one layer, made with no container engine.

use anyhow::Result;
use ring::digest::{SHA256, digest};
use serde_json::{Value, json};

use super::archive::{Archive, gzip};
use crate::architecture::Architecture;

const INDEX: &str = "application/vnd.oci.image.index.v1+json";
const MANIFEST: &str = "application/vnd.oci.image.manifest.v1+json";
const CONFIG: &str = "application/vnd.oci.image.config.v1+json";
const LAYER: &str = "application/vnd.oci.image.layer.v1.tar+gzip";

pub struct Image {
    pub repository: &'static str,
    pub tag: &'static str,
    /// The files for each architecture.
    pub layers: Vec<(Architecture, Archive)>,
    /// What the runtime is told: `Entrypoint`, `Env` and so on.
    pub config: Value,
}

impl Image {
    /// An OCI layout in a tar archive.
    pub fn to_tar(&self) -> Result<Vec<u8>> {
        let mut layout = Archive::default();
        let add =
            |(architecture, files): &(_, _)| self.add_manifest(&mut layout, *architecture, files);
        let manifests = self.layers.iter().map(add).collect::<Result<Vec<_>>>()?;
        let mut top = match &manifests[..] {
            [only] => only.clone(),
            _ => add_blob(&mut layout, INDEX, index(&manifests).into()),
        };
        top["annotations"] = json!({
            "org.opencontainers.image.ref.name": self.tag,
            "io.containerd.image.name": format!("{}:{}", self.repository, self.tag),
        });
        layout.file("index.json", index(&[top]));
        layout.file("oci-layout", r#"{"imageLayoutVersion":"1.0.0"}"#);
        layout.to_tar()
    }

    /// Returns the manifest's descriptor.
    fn add_manifest(
        &self,
        layout: &mut Archive,
        architecture: Architecture,
        files: &Archive,
    ) -> Result<Value> {
        let files = files.to_tar()?;
        let layer = add_blob(layout, LAYER, gzip(&files)?);
        let platform = json!({ "os": "linux", "architecture": architecture.name() });
        let mut config = platform.clone();
        config["config"] = self.config.clone();
        config["rootfs"] =
            json!({ "type": "layers", "diff_ids": [format!("sha256:{}", sha256(&files))] });
        let manifest = json!({
            "schemaVersion": 2,
            "mediaType": MANIFEST,
            "config": add_blob(layout, CONFIG, config.to_string().into()),
            "layers": [layer],
        });
        let mut descriptor = add_blob(layout, MANIFEST, manifest.to_string().into());
        descriptor["platform"] = platform;
        Ok(descriptor)
    }
}

fn index(manifests: &[Value]) -> String {
    json!({ "schemaVersion": 2, "mediaType": INDEX, "manifests": manifests }).to_string()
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
