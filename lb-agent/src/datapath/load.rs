//! Loading the programs over the maps that an earlier agent left pinned.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use anyhow::{Context, Result, anyhow, bail};
use aya::{
    Ebpf, EbpfLoader, VerifierLogLevel,
    programs::{Program, ProgramError},
};
use lb_common::young::WAYS;
use nix::sys::resource::{Resource, getrlimit, setrlimit};

use super::{
    maps::{Inheritance, Maps},
    options::{Options, XdpMode},
};
use crate::problem::Problem;

static OBJECT: &[u8] = aya::include_bytes_aligned!(concat!(env!("OUT_DIR"), "/lb-ebpf"));

pub const SWEEP: &str = "lb_sweep";
pub const ANNOUNCE: &str = "lb_announce";
pub const NUDGE: &str = "lb_nudge";

/// Changes nothing that is pinned or attached. Call it before any other thread is started.
pub async fn load(options: &Options, inheritance: Inheritance) -> Result<(Ebpf, Maps)> {
    let mut ebpf = load_object(options, &inheritance)?;
    let maps = inheritance
        .into_maps(&ebpf, OBJECT)
        .map_err(|error| explain("cannot create the maps", error.as_ref()))?;
    let has_xdp = options.xdp != XdpMode::Off;
    // Meanwhile the source can list the cluster.
    let verify = move || load_programs(&mut ebpf, has_xdp).map(|()| (ebpf, maps));
    tokio::task::spawn_blocking(verify).await?
}

/// Only the program that sweeps the young flows.
pub fn load_sweep(options: &Options, inheritance: &Inheritance) -> Result<OwnedFd> {
    let mut ebpf = load_object(options, inheritance)?;
    load_program(SWEEP, ebpf.program_mut(SWEEP).context("there is no sweep")?)?;
    Ok(program_fd(&ebpf, SWEEP)?.try_clone_to_owned()?)
}

fn load_object(options: &Options, inheritance: &Inheritance) -> Result<Ebpf> {
    let log_level = if tracing::enabled!(tracing::Level::DEBUG) {
        aya_log::Level::Debug as u8
    } else {
        0
    };
    let count_usage = u8::from(options.service_metrics);
    let has_recent = u8::from(inheritance.has_retired_maps());
    let buckets = inheritance.young_buckets();
    let slot_mask = (buckets * WAYS as u32).next_power_of_two() - 1;
    let mut loader = loader_without_kernel_btf()?;
    inheritance.direct(&mut loader);
    loader
        .verifier_log_level(VerifierLogLevel::DEBUG)
        .override_global(aya_log::LEVEL, &log_level, true)
        .override_global("COUNT_USAGE", &count_usage, true)
        .override_global("HAS_RECENT", &has_recent, true)
        .override_global("YOUNG_BUCKETS", &buckets, true)
        .override_global("SLOT_MASK", &slot_mask, true)
        .load(OBJECT)
        .map_err(|error| explain("cannot create the maps", &error))
}

/// The programs read no kernel structures, so there is nothing to relocate. Yet aya parses the
/// kernel's BTF whenever it can open it, which takes more memory than 10,000 Services do.
fn loader_without_kernel_btf<'a>() -> Result<EbpfLoader<'a>> {
    let (soft, hard) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, 0, hard)?;
    let loader = EbpfLoader::new();
    setrlimit(Resource::RLIMIT_NOFILE, soft, hard)?;
    Ok(loader)
}

/// Loads every program over new, small maps, to see whether the kernel takes them.
pub fn load_all_detached() -> Result<Ebpf> {
    let mut loader = EbpfLoader::new();
    let mut ebpf = loader
        .btf(None)
        .override_global(aya_log::LEVEL, &0u8, true)
        .load(OBJECT)
        .map_err(|error| explain("cannot create the maps", &error))?;
    ebpf.programs_mut()
        .try_for_each(|(name, program)| load_program(name, program))?;
    Ok(ebpf)
}

/// Verifying takes most of the time from start to serving, so the programs are verified side by
/// side, and those for unusual devices only once there is such a device.
fn load_programs(ebpf: &mut Ebpf, has_xdp: bool) -> Result<()> {
    let needed = ebpf.programs_mut().filter(|(name, _)| {
        !name.ends_with("_l3") && !name.ends_with("_mv") && (*name != "lb_xdp" || has_xdp)
    });
    std::thread::scope(|scope| {
        let loads: Vec<_> = needed
            .map(|(name, program)| scope.spawn(move || load_program(name, program)))
            .collect();
        loads.into_iter().try_for_each(|load| {
            load.join()
                .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        })
    })
}

/// The verifier's log ends with these lines, after its reason.
const STATISTICS: [&str; 3] = ["verification time", "stack depth", "processed"];

/// Does nothing if the program is loaded already.
pub fn load_program(name: &str, program: &mut Program) -> Result<()> {
    let result = match program {
        _ if program.fd().is_ok() => Ok(()),
        Program::SchedClassifier(program) => program.load(),
        Program::Xdp(program) => program.load(),
        Program::CgroupSockAddr(program) => program.load(),
        Program::CgroupSock(program) => program.load(),
        _ => bail!("the program {name} is of an unexpected kind"),
    };
    result.map_err(|error| match error {
        ProgramError::LoadError {
            io_error,
            verifier_log,
        } => {
            let log = verifier_log.to_string();
            tracing::debug!("{log}");
            let is_statistic = |line: &str| STATISTICS.iter().any(|start| line.starts_with(start));
            let reason = log
                .lines()
                .rfind(|line| !line.is_empty() && !is_statistic(line))
                .unwrap_or_default();
            let finding = format!("the kernel rejected {name}: {io_error}: {reason}");
            anyhow!(Problem::new(
                finding,
                "Holdfast needs Linux 6.1 or later, with BPF for TC and cgroups"
            ))
        }
        error => explain(&format!("cannot load {name}"), &error),
    })
}

fn explain(what: &str, error: &(dyn std::error::Error + 'static)) -> anyhow::Error {
    let cause = anyhow::Chain::new(error).last().unwrap_or(error);
    let cure = match cause
        .downcast_ref::<std::io::Error>()
        .and_then(std::io::Error::raw_os_error)
    {
        Some(libc::EPERM | libc::EACCES) => "allow the bpf system call, outside any user namespace",
        Some(libc::ENOMEM | libc::E2BIG) => "lower the --max-* sizes or raise the memory limit",
        _ => "Holdfast needs Linux 6.1 or later, with CONFIG_BPF_SYSCALL",
    };
    anyhow!(Problem::new(format!("{what}: {cause}"), cure))
}

pub fn program_fd<'a>(ebpf: &'a Ebpf, name: &str) -> Result<BorrowedFd<'a>> {
    Ok(ebpf
        .program(name)
        .with_context(|| format!("there is no program {name}"))?
        .fd()?
        .as_fd())
}
