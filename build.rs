//! Compiles the gRPC definitions, with no `protoc` to install, and links the binary to start fast.

use std::env::var;
use std::path::{Path, PathBuf};
use std::process::Command;

use prost::Message;
use protox::file::{File, FileResolver};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo:rerun-if-changed=proto");
    let out = PathBuf::from(var("OUT_DIR")?);
    let descriptors = protox::compile(["headlet/v1/headlet.proto", "headlet/v1/services.proto"], ["proto"])?;
    std::fs::write(out.join("descriptors.bin"), descriptors.encode_to_vec())?;
    let ours = tonic_prost_build::configure().build_transport(false).codec_path("crate::wire::codec::CountingCodec");
    ours.bytes(".headlet.v1.LogPart.data").compile_fds(descriptors)?;
    if var("CARGO_FEATURE_SKYPILOT").is_ok() {
        let files = ["autostop", "jobs", "managed_jobs", "serve"].map(|name| format!("skypilot/{name}.proto"));
        let descriptors = protox::Compiler::with_file_resolver(Renaming).open_files(files)?.file_descriptor_set();
        tonic_prost_build::configure().build_transport(false).compile_fds(descriptors)?;
    }

    let is_static = var("CARGO_CFG_TARGET_FEATURE").is_ok_and(|features| features.contains("crt-static"));
    if var("TARGET")? == var("HOST")? && var("CARGO_CFG_TARGET_ENV")? == "gnu" && !is_static {
        link_for_a_fast_start();
        put_hot_code_together(&out)?;
    }
    Ok(())
}

/// SkyPilot has fields named `job_id` and `_job_id`, which would be one in Rust. Names are not on the wire.
struct Renaming;

impl FileResolver for Renaming {
    fn open_file(&self, name: &str) -> Result<File, protox::Error> {
        let source = std::fs::read_to_string(Path::new("proto").join(name)).map_err(protox::Error::new)?;
        File::from_source(name, &source.replace(" _job_id ", " row_id "))
    }
}

/// A command runs little of the code, and faults in most of it if that is spread out. `benches/hot-code` makes the
/// list. A name that is out of date costs only time.
fn put_hot_code_together(out: &Path) -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo:rerun-if-changed=hot_code.txt");
    if var("PROFILE")? != "release" || var("RUSTC_LINKER").is_ok() {
        return Ok(());
    }
    let names = std::fs::read_to_string("hot_code.txt")?;
    let sections: String = names.lines().map(|name| format!("*(.text.{name} .text.unlikely.{name})\n")).collect();
    let script = out.join("hot_code.ld");
    std::fs::write(&script, format!("SECTIONS {{ .text.hot : {{\n{sections}}} }} INSERT BEFORE .text;\n"))?;
    let argument = format!("-T{}", script.display());
    // lld and GNU ld read such a script, but gold and mold do not.
    std::fs::write(out.join("trial.rs"), "fn main() {}")?;
    let mut trial = Command::new(var("RUSTC")?);
    trial.current_dir(out).args(var("CARGO_ENCODED_RUSTFLAGS")?.split_terminator('\x1f'));
    if trial.args(["trial.rs", &format!("-Clink-arg={argument}")]).output()?.status.success() {
        println!("cargo:rustc-link-arg-bins={argument}");
    }
    Ok(())
}

/// Much of a command's time is the loader's. A fixed address spares it the relocations, and a
/// built-in unwinder one library. libc stays shared, because NVIDIA's library is loaded beside it.
/// This is done here, and not in Cargo's configuration, so that `cargo install` does it too.
fn link_for_a_fast_start() {
    println!("cargo:rustc-link-arg-bins=-no-pie");
    // Zig, which links the wheel, brings an unwinder of its own. This machine's may need a newer glibc.
    if var("RUSTC_LINKER").is_ok_and(|linker| linker.contains("zig")) {
        return;
    }
    let Ok(found) = Command::new("cc").arg("-print-file-name=libgcc_eh.a").output() else { return };
    let unwinder = String::from_utf8_lossy(&found.stdout);
    if Path::new(unwinder.trim()).is_absolute() {
        println!("cargo:rustc-link-arg-bins=-Wl,--whole-archive,{},--no-whole-archive", unwinder.trim());
    }
}
