//! Downloading and unpacking single conda-forge packages.

use std::fs;
use std::io::{self, Cursor, IsTerminal, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rattler_conda_types::{Channel, ChannelConfig};
use ring::digest::{SHA256, digest};
use ureq::tls::{Certificate, RootCerts, TlsConfig};

const MEBIBYTE: usize = 1 << 20;

/// One exact build of a package.
pub struct Package {
    pub name: &'static str,
    pub version: &'static str,
    pub platform: &'static str,
    /// The build string, with the archive's extension.
    pub build: &'static str,
    pub sha256: &'static str,
    /// The files and folders to unpack.
    pub keep: &'static [&'static str],
}

impl Package {
    /// Creates `folder`, complete and verified or not at all.
    pub fn unpack_to(&self, folder: &Path) -> Result<()> {
        let archive = download(&self.url())?;
        self.verify(&archive)?;

        let parent = folder.parent().context("the cache has no parent")?;
        fs::create_dir_all(parent)?;
        let draft = tempfile::tempdir_in(parent)?;
        let unpacked = draft.path().join(self.name);
        fs::create_dir(&unpacked)?;
        if self.build.ends_with(".tar.bz2") {
            self.untar(
                bzip2::read::MultiBzDecoder::new(archive.as_slice()),
                &unpacked,
            )?;
        } else {
            let mut zip = zip::ZipArchive::new(Cursor::new(archive))?;
            let payload = format!("pkg-{}", self.file_name().replace(".conda", ".tar.zst"));
            self.untar(zstd::Decoder::new(zip.by_name(&payload)?)?, &unpacked)?;
        }
        Ok(fs::rename(unpacked, folder)?)
    }

    fn file_name(&self) -> String {
        format!("{}-{}-{}", self.name, self.version, self.build)
    }

    fn url(&self) -> String {
        let channel = Channel::from_name(
            "conda-forge",
            &ChannelConfig::default_with_root_dir(PathBuf::new()),
        );
        let base = channel.base_url.as_str().trim_end_matches('/');
        format!("{base}/{}/{}", self.platform, self.file_name())
    }

    fn verify(&self, archive: &[u8]) -> Result<()> {
        let found: String = digest(&SHA256, archive)
            .as_ref()
            .iter()
            .map(|byte| format!("{byte:02x}"))
            .collect();
        ensure!(
            found == self.sha256,
            "its SHA-256 is {found}, not {}",
            self.sha256
        );
        Ok(())
    }

    fn untar(&self, tar: impl Read, folder: &Path) -> Result<()> {
        for entry in tar::Archive::new(tar).entries()? {
            let mut entry = entry?;
            let path = entry.path()?;
            if self.keep.iter().any(|kept| path.starts_with(kept)) {
                entry.unpack_in(folder)?;
            }
        }
        Ok(())
    }
}

fn download(url: &str) -> Result<Vec<u8>> {
    let mut body = client()
        .get(url)
        .call()
        .with_context(|| url.to_owned())?
        .into_body();
    let total = body.content_length().unwrap_or(0) as usize / MEBIBYTE;
    let mut reader = body.as_reader();
    let mut bytes = Vec::new();
    while reader
        .by_ref()
        .take(MEBIBYTE as u64)
        .read_to_end(&mut bytes)?
        > 0
    {
        if io::stderr().is_terminal() {
            eprint!("    {} of {total} MiB\r", bytes.len() / MEBIBYTE);
        }
    }
    eprintln!("    {} MiB downloaded, unpacking", bytes.len() / MEBIBYTE);
    Ok(bytes)
}

/// Trusts what the system trusts, `SSL_CERT_FILE` included.
#[expect(
    deprecated,
    reason = "ring builds far sooner than aws-lc; downloads are public and checked"
)]
fn client() -> ureq::Agent {
    let roots = rustls_native_certs::load_native_certs().certs;
    let roots = roots
        .iter()
        .map(|root| Certificate::from_der(root).to_owned());
    let tls = TlsConfig::builder()
        .unversioned_rustls_crypto_provider(Arc::new(rustls::crypto::ring::default_provider()))
        .root_certs(RootCerts::from(roots))
        .build();
    ureq::Agent::config_builder()
        .tls_config(tls)
        .timeout_connect(Some(Duration::from_secs(30)))
        .timeout_global(Some(Duration::from_secs(30 * 60)))
        .build()
        .into()
}

#[cfg(test)]
mod tests {
    use crate::tools::LAB;

    #[test]
    fn an_archive_with_another_digest_is_refused() {
        let error = LAB[0].verify(b"not the archive").unwrap_err();
        assert!(error.to_string().contains(LAB[0].sha256));
    }
}
