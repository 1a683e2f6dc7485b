//! What the agent knows, saved so that it can start without an apiserver.
//!
//! The file is one line, `holdfast-snapshot <format> <length> <crc32>`, and then that many bytes of
//! JSON. Readers ignore fields they do not know, so adding one needs no new format.

use std::{
    fs::{self, File},
    io::{self, BufWriter, Read, Write},
    os::unix::fs::{FileExt, OpenOptionsExt},
    path::{Path, PathBuf},
    sync::Arc,
    time::{SystemTime, UNIX_EPOCH},
};

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};

use super::{printable, shared};
use crate::{
    health::{Mode, SavedHealth},
    model::{Change, Cluster, Listing, Node, Service, Slice},
};

const MAGIC: &str = "holdfast-snapshot";
const FORMAT: u32 = 1;
const FILE: &str = "snapshot";
const DRAFT: &str = "snapshot.new";
const MAX_BYTES: u64 = 512 << 20;
const WRITE_BUFFER: usize = 64 << 10;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Snapshot {
    /// Compared with the one in the maps, to tell whether those are ahead.
    pub revision: u64,
    /// The same for health.
    pub verdicts: u64,
    pub node_name: String,
    pub node_count: usize,
    pub nodes: Vec<Node>,
    pub services: Vec<Arc<Service>>,
    pub slices: Vec<Slice>,
    pub health: SavedHealth,
    /// What the operator has switched health to, overriding the flag.
    pub health_mode: Option<Mode>,
    /// No Services had been listed yet, so their absence means nothing.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub partial: bool,
}

impl Snapshot {
    /// Shares the cluster's objects, so that another thread can encode them.
    pub fn of(cluster: &Cluster, node_name: &str) -> Self {
        Self {
            revision: 0,
            verdicts: 0,
            node_name: node_name.to_owned(),
            node_count: cluster.node_count(),
            nodes: cluster.nodes().cloned().collect(),
            services: cluster.services().cloned().collect(),
            slices: cluster.all_slices().cloned().collect(),
            health: SavedHealth::default(),
            health_mode: None,
            partial: false,
        }
    }

    /// What an agent knows that has none.
    pub fn empty() -> Self {
        Self {
            partial: true,
            ..Self::of(&Cluster::default(), "")
        }
    }

    pub fn own_node(&self) -> Option<&Node> {
        self.nodes.iter().find(|node| *node.name == *self.node_name)
    }

    /// Moves the objects out, as the changes that bring an empty cluster to the saved state.
    pub fn take_changes(&mut self) -> impl Iterator<Item = Change> + use<> {
        let mut listing = Listing {
            services: std::mem::take(&mut self.services)
                .into_iter()
                .map(Arc::unwrap_or_clone)
                .collect(),
            slices: std::mem::take(&mut self.slices),
        };
        shared::deduplicate(&mut listing);
        let nodes = std::mem::take(&mut self.nodes)
            .into_iter()
            .map(|node| Change::Node(node.name.clone(), Some(node)));
        nodes.chain([Change::NodeCount(self.node_count), Change::Listed(listing)])
    }

    fn encode(&self, mut file: &File) -> io::Result<()> {
        file.write_all(header(0, 0).as_bytes())?;
        let body = Body {
            file,
            length: 0,
            checksum: crc32fast::Hasher::new(),
        };
        let mut buffered = BufWriter::with_capacity(WRITE_BUFFER, body);
        serde_json::to_writer(&mut buffered, self)?;
        let body = buffered.into_inner()?;
        file.write_all_at(header(body.length, body.checksum.finalize()).as_bytes(), 0)
    }

    fn decode(bytes: &[u8]) -> Result<Self> {
        let end = bytes
            .iter()
            .take(100)
            .position(|&byte| byte == b'\n')
            .context("it has no header")?;
        let (header, body) = (String::from_utf8_lossy(&bytes[..end]), &bytes[end + 1..]);
        let mut words = header.split(' ');
        ensure!(words.next() == Some(MAGIC), "it is not a Holdfast snapshot");
        let mut number = |radix| {
            words
                .next()
                .and_then(|word| u64::from_str_radix(word, radix).ok())
                .context("its header is corrupt")
        };
        let format = number(10)?;
        ensure!(
            format == u64::from(FORMAT),
            "it has format {format}, and this build reads only format {FORMAT}"
        );
        let (length, checksum) = (number(10)?, number(16)?);
        ensure!(
            body.len() as u64 >= length,
            "it is truncated, to {} of {length} bytes",
            body.len()
        );
        ensure!(
            u64::from(crc32fast::hash(body)) == checksum,
            "it is corrupt: the checksum does not match"
        );
        serde_json::from_slice(body)
            .or_else(|error| bail!("it is corrupt: {}", printable(&error.to_string())))
    }
}

/// Always equally long, so that it can be filled in after the body.
fn header(length: u64, checksum: u32) -> String {
    format!("{MAGIC} {FORMAT} {length:012} {checksum:08x}\n")
}

/// A file that takes the measure of what is written to it.
struct Body<'a> {
    file: &'a File,
    length: u64,
    checksum: crc32fast::Hasher,
}

impl Write for Body<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let written = self.file.write(bytes)?;
        self.length += written as u64;
        self.checksum.update(&bytes[..written]);
        Ok(written)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file.flush()
    }
}

/// The snapshot's place in the state folder.
#[derive(Clone)]
pub struct Store {
    folder: PathBuf,
}

impl Store {
    pub fn new(folder: &Path) -> Self {
        Self {
            folder: folder.to_owned(),
        }
    }

    /// A snapshot that cannot be used is set aside, with a warning, and never destroyed.
    pub fn read(&self, node_name: &str) -> Option<Snapshot> {
        let path = self.folder.join(FILE);
        let error = match Self::try_read(&path, node_name) {
            Ok(snapshot) => return snapshot,
            Err(error) => error,
        };
        let seconds = SystemTime::now()
            .duration_since(UNIX_EPOCH)
            .unwrap_or_default()
            .as_secs();
        let aside = (seconds..)
            .map(|stamp| self.folder.join(format!("{FILE}.rejected-{stamp}")))
            .find(|aside| !aside.exists())?;
        let fate = match fs::rename(&path, &aside) {
            Ok(()) => format!("set aside as {}", aside.display()),
            Err(error) => format!("left in place ({error})"),
        };
        tracing::warn!(
            "cannot use the snapshot {}: {error:#}; {fate}",
            path.display()
        );
        None
    }

    /// Reads it, whichever node's it is, and changes nothing.
    pub fn peek(&self) -> Result<Snapshot> {
        Self::load(&self.folder.join(FILE))?.context("there is none")
    }

    fn try_read(path: &Path, node_name: &str) -> Result<Option<Snapshot>> {
        let snapshot = Self::load(path)?;
        if let Some(other) = snapshot.as_ref().filter(|it| it.node_name != node_name) {
            bail!("it belongs to the node {}", printable(&other.node_name));
        }
        Ok(snapshot)
    }

    fn load(path: &Path) -> Result<Option<Snapshot>> {
        let file = match File::open(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            file => file?,
        };
        let size = file.metadata()?.len();
        ensure!(
            size <= MAX_BYTES,
            "it is larger than {} MiB",
            MAX_BYTES >> 20
        );
        let mut bytes = Vec::with_capacity(size as usize);
        file.take(MAX_BYTES).read_to_end(&mut bytes)?;
        Snapshot::decode(&bytes).map(Some)
    }

    /// Replaces the snapshot in one step, and returns its size. Blocks until the disk has it.
    pub fn write(&self, snapshot: &Snapshot) -> Result<u64> {
        let draft = self.folder.join(DRAFT);
        let write = || {
            let file = File::options()
                .write(true)
                .create(true)
                .truncate(true)
                .mode(0o600)
                .open(&draft)?;
            snapshot.encode(&file)?;
            file.sync_all()?;
            fs::rename(&draft, self.folder.join(FILE))?;
            File::open(&self.folder)?.sync_all()?;
            file.metadata().map(|file| file.len())
        };
        write()
            .inspect_err(|_| _ = fs::remove_file(&draft))
            .with_context(|| format!("cannot save the snapshot in {}", self.folder.display()))
    }

    /// Whether a file in the state folder is a snapshot, a draft of one or one set aside.
    pub fn owns(file_name: &str) -> bool {
        file_name == FILE || file_name == DRAFT || file_name.starts_with("snapshot.rejected-")
    }
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*};

    use super::*;
    use crate::{
        model::fixtures::{ip, name, seeded, tcp},
        routing::{Eviction, Evictions},
    };

    /// Uses every field of format 1. It must open whole in every later one, so it never changes.
    const FORMAT_1: &[u8] = include_bytes!("../../fixtures/snapshot-format-1");

    fn body() -> &'static [u8] {
        FORMAT_1.splitn(2, |&byte| byte == b'\n').last().unwrap()
    }

    fn decode_body(body: &[u8]) -> Result<Snapshot> {
        let header = header(body.len() as u64, crc32fast::hash(body));
        Snapshot::decode(&[header.as_bytes(), body].concat())
    }

    #[test]
    fn format_1_opens_whole() {
        let snapshot = Snapshot::decode(FORMAT_1).unwrap();
        let written: serde_json::Value = serde_json::from_slice(body()).unwrap();
        assert_eq!(serde_json::to_value(&snapshot).unwrap(), written);
        assert_eq!(
            (
                &snapshot.services[0].name,
                &snapshot.services[0].cluster_ips[..]
            ),
            (&name("web"), &[ip("10.96.0.80"), ip("fd00:96::50")][..])
        );
        assert_eq!(
            snapshot.health.eviction(&tcp("10.244.0.5", 8080)),
            Some(Eviction::Certain)
        );
    }

    #[test]
    fn what_cannot_be_used_is_set_aside_whole() {
        let newer = [b"holdfast-snapshot 2 ", &FORMAT_1[20..]].concat();
        let cases = [
            (&FORMAT_1[..300], "worker-1", "truncated"),
            (&newer, "worker-1", "format 2"),
            (FORMAT_1, "worker-2", "belongs to"),
            (b"", "worker-1", "no header"),
        ];
        for (bytes, node, cause) in cases {
            let folder = tempfile::tempdir().unwrap();
            let path = folder.path().join(FILE);
            fs::write(&path, bytes).unwrap();
            let error = Store::try_read(&path, node).unwrap_err().to_string();
            assert!(error.contains(cause), "{error}");

            assert_eq!(Store::new(folder.path()).read(node), None);
            let files: Vec<_> = fs::read_dir(folder.path())
                .unwrap()
                .map(|entry| entry.unwrap().path())
                .collect();
            assert!(files.len() == 1 && files[0] != path, "{files:?}");
            assert_eq!(fs::read(&files[0]).unwrap(), bytes);
        }
    }

    #[test]
    fn what_is_written_is_read_back() {
        let folder = tempfile::tempdir().unwrap();
        let store = Store::new(folder.path());
        let size = store.write(&Snapshot::decode(FORMAT_1).unwrap()).unwrap();
        assert_eq!(size, folder.path().join(FILE).metadata().unwrap().len());
        assert_eq!(
            store.read("worker-1"),
            Some(Snapshot::decode(FORMAT_1).unwrap())
        );
    }

    /// Each edit replaces some bytes with others.
    fn mutate(original: &[u8], edits: Vec<(prop::sample::Index, usize, Vec<u8>)>) -> Vec<u8> {
        let mut bytes = original.to_vec();
        for (at, length, replacement) in edits {
            let start = at.index(bytes.len());
            bytes.splice(start..bytes.len().min(start + length), replacement);
        }
        bytes
    }

    fn edits() -> impl Strategy<Value = Vec<(prop::sample::Index, usize, Vec<u8>)>> {
        let byte = prop_oneof![
            any::<u8>(),
            prop::sample::select(&b"0123456789{}[]\",:-e"[..])
        ];
        vec(
            (any::<prop::sample::Index>(), 0..4usize, vec(byte, 0..4)),
            1..4,
        )
    }

    proptest! {
        #![proptest_config(seeded(3000))]

        #[test]
        fn damage_is_never_taken_for_data(edits in edits()) {
            if let Ok(snapshot) = Snapshot::decode(&mutate(FORMAT_1, edits)) {
                prop_assert_eq!(snapshot, Snapshot::decode(FORMAT_1).unwrap());
            }
        }

        /// Past the checksum, whatever is accepted must be fit to route and to save again.
        #[test]
        fn any_body_is_refused_or_usable(edits in edits()) {
            let body = mutate(body(), edits);
            if let Ok(mut snapshot) = decode_body(&body) {
                let (mut cluster, mut router) = (Cluster::default(), crate::routing::Router::default());
                snapshot.take_changes().for_each(|change| cluster.apply(change, &mut |service, _| router.touch(service)));
                while router.poll(&cluster, &Node::named("worker-1"), &snapshot.health).is_some() {}
                let again = Snapshot { health: snapshot.health, ..Snapshot::of(&cluster, "worker-1") };
                prop_assert!(decode_body(&serde_json::to_vec(&again).unwrap()).is_ok());
            }
        }
    }
}
