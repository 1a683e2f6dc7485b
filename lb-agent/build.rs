//! Builds the kernel programs, which the agent embeds.
//!
//! Stable Rust can do it with two additions, fetched here if they are missing: `bpf-linker`, and
//! the source of `core`, of which there is no prebuilt copy for BPF.

use std::{
    env, fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, bail, ensure};
use object::build::elf::{Builder, SectionData};

/// The last version that uses rustc's own LLVM and needs none from the system.
const BPF_LINKER_VERSION: &str = "0.10.4";
const CORE_SOURCE: &str = "lib/rustlib/src/rust/library";
const TARGET: &str = "bpfel-unknown-none";

fn main() -> Result<()> {
    for path in ["../lb-ebpf", "../lb-common", "../Cargo.toml"] {
        println!("cargo::rerun-if-changed={path}");
    }
    let out = PathBuf::from(env::var("OUT_DIR")?);
    let flags = [
        format!(
            "--cfg=bpf_target_arch=\"{}\"",
            env::var("CARGO_CFG_TARGET_ARCH")?
        ),
        format!("-Clinker={}", bpf_linker()?.display()),
        "-Clink-arg=--btf".to_owned(),
        // Otherwise every `memset` and `memmove`, however short, becomes a byte-wise loop.
        "-Clink-arg=--disable-expand-memcpy-in-order".to_owned(),
        "-Ctarget-cpu=v3".to_owned(),
    ];
    let target_dir = shared_target_dir(&out);
    let mut build = cargo();
    build
        .args([
            "build",
            "--package",
            "lb-ebpf",
            "--profile",
            "bpf",
            "-Zbuild-std=core",
        ])
        .args(["--target", TARGET, "--target-dir"])
        .arg(&target_dir)
        .env("RUSTC_BOOTSTRAP", "1")
        .env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f"));
    if let Some(source) = core_source_outside_sysroot()? {
        build.env("__CARGO_TESTS_ONLY_SRC_ROOT", source);
    }
    ensure!(
        build.status()?.success(),
        "the kernel programs did not build"
    );
    let object = fs::read(target_dir.join(TARGET).join("bpf/lb-ebpf"))?;
    Ok(fs::write(out.join("lb-ebpf"), stripped(&object)?)?)
}

/// DWARF is four fifths of the object, and of no use once the linker has made BTF of it.
fn stripped(object: &[u8]) -> Result<Vec<u8>> {
    let mut builder = Builder::read(object)?;
    for section in &mut builder.sections {
        let name = section.name.strip_prefix(b".rel").unwrap_or(&section.name);
        section.delete = name.starts_with(b".debug_") || *section.name == *b".rel.BTF.ext";
        if let (b".BTF.ext", SectionData::Data(data)) = (&*section.name, &mut section.data) {
            drop_line_numbers(data.to_mut());
        }
    }
    builder.delete_orphans();
    // LLVM keeps the names of sections with those of symbols, and this writer keeps them apart.
    let names = builder.sections.add();
    names.name = b".shstrtab"[..].into();
    (names.sh_type, names.data) = (object::elf::SHT_STRTAB, SectionData::SectionString);
    let mut stripped = Vec::new();
    builder.write(&mut stripped)?;
    Ok(stripped)
}

/// aya keeps a copy of the whole table of lines for each function, which would take 170 MiB.
fn drop_line_numbers(extension: &mut Vec<u8>) {
    // `struct btf_ext_header` has its own length at 4, and then the offset and length of each table.
    // That of the functions comes first.
    let field = |at: usize| u32::from_le_bytes([0, 1, 2, 3].map(|n| extension[at + n])) as usize;
    let (header, functions_end) = (field(4), field(8) + field(12));
    extension[16..header].fill(0);
    extension.truncate(header + functions_end);
}

/// Beside the profiles' folders, so that checking, testing and releasing build `core` only once.
fn shared_target_dir(out: &Path) -> PathBuf {
    // `out` is <target>/<profile>/build/<package>/out.
    out.ancestors().nth(4).unwrap_or(out).join("kernel")
}

/// Cargo, without the settings that the outer build meant for the host.
fn cargo() -> Command {
    let mut cargo = Command::new(env::var_os("CARGO").unwrap_or("cargo".into()));
    for name in [
        "CARGO_ENCODED_RUSTFLAGS",
        "RUSTFLAGS",
        "RUSTC_WORKSPACE_WRAPPER",
        "CARGO_TARGET_DIR",
        "CARGO_BUILD_TARGET",
    ] {
        cargo.env_remove(name);
    }
    cargo
}

fn cache() -> Result<PathBuf> {
    let folder = |name| {
        env::var_os(name)
            .filter(|path| !path.is_empty())
            .map(PathBuf::from)
    };
    folder("HOLDFAST_CACHE")
        .or_else(|| Some(folder("XDG_CACHE_HOME")?.join("holdfast")))
        .or_else(|| Some(folder("HOME")?.join(".cache/holdfast")))
        .context("no folder for build tools: set HOLDFAST_CACHE")
}

fn bpf_linker() -> Result<PathBuf> {
    let root = cache()?.join(format!("bpf-linker-{BPF_LINKER_VERSION}"));
    let linker = root.join("bin/bpf-linker");
    if !linker.exists() {
        let version = Command::new("bpf-linker").arg("--version").output();
        let wanted = format!("bpf-linker {BPF_LINKER_VERSION}\n");
        if version.is_ok_and(|output| output.stdout.starts_with(wanted.as_bytes())) {
            return Ok("bpf-linker".into());
        }
        let package = format!("bpf-linker@{BPF_LINKER_VERSION}");
        // LLVM does the work, so optimising the linker itself would only delay the first build.
        let status = cargo()
            .args(["install", &package, "--locked", "--debug", "--root"])
            .arg(&root)
            .status()?;
        ensure!(
            status.success(),
            "bpf-linker is missing and could not be fetched; while online, run: cargo install {package} --locked"
        );
    }
    Ok(linker)
}

/// `None` if the toolchain has the source, which is where cargo looks by itself.
fn core_source_outside_sysroot() -> Result<Option<PathBuf>> {
    let rustc = env::var("RUSTC")?;
    let sysroot = Command::new(rustc)
        .args(["--print", "sysroot"])
        .output()?
        .stdout;
    let in_sysroot = Path::new(String::from_utf8(sysroot)?.trim()).join(CORE_SOURCE);
    if in_sysroot.exists() {
        return Ok(None);
    }
    let cached = cache()?.join("rust-src-1.95.0").join(CORE_SOURCE);
    if cached.exists() {
        return Ok(Some(cached));
    }
    let added = Command::new("rustup")
        .args(["component", "add", "rust-src"])
        .status();
    if added.is_ok_and(|status| status.success()) && in_sysroot.exists() {
        return Ok(None);
    }
    bail!(
        "the source of Rust's core library is missing and rustup could not add it; get it with: cargo xtask setup"
    )
}
