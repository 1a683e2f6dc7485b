//! The `bpf` system calls that aya lacks or ties to an interface's name: batch reads, links by
//! ifindex, link updates and link targets, and access to any map by its descriptor alone.

use std::{
    ffi::CString,
    io,
    os::{
        fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd},
        unix::ffi::OsStrExt,
    },
    path::Path,
};

use aya_obj::generated::{bpf_attach_type, bpf_cmd};
use bytemuck::{Pod, Zeroable};

/// How much of a map one system call reads.
const BATCH_BYTES: usize = 48 << 10;

/// # Safety
///
/// `attributes` must be the start of `union bpf_attr` for `command`, and each address in it must
/// be valid for what the kernel reads or writes there.
unsafe fn bpf<T: Pod>(command: bpf_cmd, attributes: &mut T) -> io::Result<i32> {
    // SAFETY: passed on to the caller.
    let result = unsafe {
        libc::syscall(
            libc::SYS_bpf,
            command as u32,
            std::ptr::from_mut(attributes),
            size_of::<T>(),
        )
    };
    if result < 0 {
        Err(io::Error::last_os_error())
    } else {
        Ok(result as i32)
    }
}

fn raw(fd: BorrowedFd) -> u32 {
    fd.as_raw_fd() as u32
}

/// The start of `struct bpf_map_info`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct MapInfo {
    pub kind: u32,
    pub id: u32,
    pub key_size: u32,
    pub value_size: u32,
    pub max_entries: u32,
}

/// The start of `struct bpf_link_info`.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
pub struct LinkInfo {
    kind: u32,
    id: u32,
    pub program_id: u32,
    padding: u32,
    /// An ifindex, or the start of a cgroup's id. Zero once the link is detached.
    pub target: u32,
}

/// `T` is the start of the information on the descriptor's kind of object.
pub fn info<T: Pod>(fd: BorrowedFd) -> io::Result<T> {
    #[repr(C)]
    #[derive(Clone, Copy, Pod, Zeroable)]
    struct Attributes(u32, u32, u64);

    let mut info = T::zeroed();
    // SAFETY: the kernel writes at most the given length. `info` is zero, so holds no address.
    unsafe {
        bpf(
            bpf_cmd::BPF_OBJ_GET_INFO_BY_FD,
            &mut Attributes(raw(fd), size_of::<T>() as u32, &raw mut info as u64),
        )
    }?;
    Ok(info)
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct PinAttributes {
    path: u64,
    fd: u32,
    flags: u32,
}

pub fn pin(fd: BorrowedFd, path: &Path) -> io::Result<()> {
    let path = CString::new(path.as_os_str().as_bytes())?;
    // SAFETY: `path` outlives the call.
    unsafe {
        bpf(
            bpf_cmd::BPF_OBJ_PIN,
            &mut PinAttributes {
                path: path.as_ptr() as u64,
                fd: raw(fd),
                flags: 0,
            },
        )
    }
    .map(drop)
}

pub fn open_pin(path: &Path) -> io::Result<OwnedFd> {
    let path = CString::new(path.as_os_str().as_bytes())?;
    // SAFETY: `path` outlives the call, which returns a new descriptor.
    unsafe {
        Ok(OwnedFd::from_raw_fd(bpf(
            bpf_cmd::BPF_OBJ_GET,
            &mut PinAttributes {
                path: path.as_ptr() as u64,
                fd: 0,
                flags: 0,
            },
        )?))
    }
}

/// `target` is an ifindex or a cgroup's descriptor, as `hook` demands.
pub fn create_link(
    program: BorrowedFd,
    target: u32,
    hook: bpf_attach_type,
    flags: u32,
) -> io::Result<OwnedFd> {
    // SAFETY: the attributes hold no address, and the call returns a new descriptor.
    unsafe {
        Ok(OwnedFd::from_raw_fd(bpf(
            bpf_cmd::BPF_LINK_CREATE,
            &mut [raw(program), target, hook as u32, flags],
        )?))
    }
}

/// Swaps the link's program; no packet passes in between.
pub fn update_link(link: BorrowedFd, program: BorrowedFd) -> io::Result<()> {
    // SAFETY: the attributes hold no address.
    unsafe { bpf(bpf_cmd::BPF_LINK_UPDATE, &mut [raw(link), raw(program)]) }.map(drop)
}

/// Detaches at once, whoever else holds the link.
pub fn detach_link(link: BorrowedFd) -> io::Result<()> {
    // SAFETY: the attributes hold no address.
    unsafe { bpf(bpf_cmd::BPF_LINK_DETACH, &mut [raw(link)]) }.map(drop)
}

/// The ids of the programs that run at a hook of a cgroup, inherited ones included.
pub fn effective_programs(cgroup: BorrowedFd, hook: bpf_attach_type) -> io::Result<Vec<u32>> {
    const BPF_F_QUERY_EFFECTIVE: u32 = 1;
    query_programs(raw(cgroup), hook, BPF_F_QUERY_EFFECTIVE)
}

/// The ids of the programs on one of a device's TCX hooks.
pub fn attached_programs(ifindex: u32, hook: bpf_attach_type) -> io::Result<Vec<u32>> {
    query_programs(ifindex, hook, 0)
}

fn query_programs(target: u32, hook: bpf_attach_type, query_flags: u32) -> io::Result<Vec<u32>> {
    #[repr(C)]
    #[derive(Clone, Copy, Pod, Zeroable)]
    struct Attributes {
        target: u32,
        hook: u32,
        query_flags: u32,
        attach_flags: u32,
        ids: u64,
        count: u32,
        /// The kernel writes a revision here, whatever length we give.
        rest: [u32; 9],
    }

    let mut ids = vec![0u32; 256];
    let mut attributes = Attributes {
        target,
        hook: hook as u32,
        query_flags,
        ids: ids.as_mut_ptr() as u64,
        count: ids.len() as u32,
        ..Zeroable::zeroed()
    };
    // SAFETY: `ids` holds `count` elements.
    unsafe { bpf(bpf_cmd::BPF_PROG_QUERY, &mut attributes) }?;
    ids.truncate(attributes.count as usize);
    Ok(ids)
}

/// Runs a TC program on a frame, and returns its result.
pub fn run_program(program: BorrowedFd, frame: &[u8]) -> io::Result<u32> {
    #[repr(C)]
    #[derive(Clone, Copy, Pod, Zeroable)]
    struct Attributes {
        program: u32,
        result: u32,
        size: u32,
        size_out: u32,
        frame: u64,
        /// The kernel writes to some of these, whatever length we give.
        rest: [u64; 7],
    }

    let mut attributes = Attributes {
        program: raw(program),
        size: frame.len() as u32,
        frame: frame.as_ptr() as u64,
        ..Zeroable::zeroed()
    };
    // SAFETY: `frame` outlives the call, and there is no buffer for output.
    unsafe { bpf(bpf_cmd::BPF_PROG_TEST_RUN, &mut attributes) }?;
    Ok(attributes.result)
}

pub fn load_btf(btf: &[u8]) -> io::Result<OwnedFd> {
    #[repr(C)]
    #[derive(Clone, Copy, Pod, Zeroable)]
    struct Attributes {
        btf: u64,
        log: u64,
        size: u32,
        /// The kernel may write the log's size here.
        rest: [u32; 3],
    }

    let mut attributes = Attributes {
        btf: btf.as_ptr() as u64,
        size: btf.len() as u32,
        ..Zeroable::zeroed()
    };
    // SAFETY: `btf` outlives the call, which returns a new descriptor.
    unsafe {
        Ok(OwnedFd::from_raw_fd(bpf(
            bpf_cmd::BPF_BTF_LOAD,
            &mut attributes,
        )?))
    }
}

/// Any map that is not per CPU, with keys and values as bytes.
pub struct RawMap {
    fd: OwnedFd,
    info: MapInfo,
}

impl RawMap {
    pub fn new(fd: OwnedFd) -> io::Result<Self> {
        Ok(Self {
            info: info(std::os::fd::AsFd::as_fd(&fd))?,
            fd,
        })
    }

    pub fn fd(&self) -> BorrowedFd<'_> {
        std::os::fd::AsFd::as_fd(&self.fd)
    }

    pub fn info(&self) -> &MapInfo {
        &self.info
    }

    /// `value` must be null or valid for the map's value size.
    fn element(
        &self,
        command: bpf_cmd,
        key: &[u8],
        value: *const u8,
        flags: u64,
    ) -> io::Result<()> {
        #[repr(C)]
        #[derive(Clone, Copy, Pod, Zeroable)]
        struct Attributes(u32, u32, u64, u64, u64);

        assert_eq!(key.len(), self.info.key_size as usize);
        // SAFETY: the key's size was just checked, and each caller checks the value's.
        unsafe {
            bpf(
                command,
                &mut Attributes(raw(self.fd()), 0, key.as_ptr() as u64, value as u64, flags),
            )
        }
        .map(drop)
    }

    pub fn get(&self, key: &[u8], value: &mut [u8]) -> io::Result<()> {
        assert_eq!(value.len(), self.info.value_size as usize);
        self.element(bpf_cmd::BPF_MAP_LOOKUP_ELEM, key, value.as_mut_ptr(), 0)
    }

    pub fn put(&self, key: &[u8], value: &[u8], flags: u64) -> io::Result<()> {
        assert_eq!(value.len(), self.info.value_size as usize);
        self.element(bpf_cmd::BPF_MAP_UPDATE_ELEM, key, value.as_ptr(), flags)
    }

    pub fn delete(&self, key: &[u8]) -> io::Result<()> {
        self.element(bpf_cmd::BPF_MAP_DELETE_ELEM, key, std::ptr::null(), 0)
    }

    pub fn count(&self) -> io::Result<usize> {
        let mut entries = 0;
        self.scan(|_, _| entries += 1)?;
        Ok(entries)
    }

    pub fn copy_to(&self, target: &Self) -> io::Result<()> {
        let mut result = Ok(());
        self.scan(|key, value| {
            if result.is_ok() {
                result = target.put(key, value, 0);
            }
        })?;
        result
    }

    /// Calls `visit` with every key and value.
    pub fn scan(&self, mut visit: impl FnMut(&[u8], &[u8])) -> io::Result<()> {
        #[repr(C)]
        #[derive(Clone, Copy, Pod, Zeroable)]
        struct Attributes {
            resume_from: u64,
            stopped_at: u64,
            keys: u64,
            values: u64,
            count: u32,
            fd: u32,
        }

        let (key_size, value_size) = (self.info.key_size as usize, self.info.value_size as usize);
        let batch = BATCH_BYTES / (key_size + value_size);
        let (mut keys, mut values) = (vec![0; batch * key_size], vec![0; batch * value_size]);
        // A bucket's number for a hash map, a key for the others.
        let mut cursor = vec![0u8; key_size.max(size_of::<u32>())];
        let cursor = cursor.as_mut_ptr() as u64;
        let mut resume_from = 0;
        loop {
            let mut attributes = Attributes {
                resume_from,
                stopped_at: cursor,
                keys: keys.as_mut_ptr() as u64,
                values: values.as_mut_ptr() as u64,
                count: batch as u32,
                fd: raw(self.fd()),
            };
            // SAFETY: the buffers hold `count` keys and values, and the cursor either kind of position.
            let is_last = match unsafe { bpf(bpf_cmd::BPF_MAP_LOOKUP_BATCH, &mut attributes) } {
                Err(error) if error.kind() == io::ErrorKind::NotFound => true,
                result => result.map(|_| false)?,
            };
            let entries = keys
                .chunks_exact(key_size)
                .zip(values.chunks_exact(value_size));
            entries
                .take(attributes.count as usize)
                .for_each(|(key, value)| visit(key, value));
            if is_last {
                return Ok(());
            }
            resume_from = cursor;
        }
    }
}
