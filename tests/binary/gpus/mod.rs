//! GPUs, through a stand-in for the driver's library.

mod amd;
mod discovery;
mod drains;
mod faults;
mod users;

use std::os::unix::fs::MetadataExt;

use crate::harness::*;

/// What ends the UUIDs of this sandbox's cards.
fn tag(sandbox: &Sandbox) -> String {
    format!("-{:x}", sandbox.path("").metadata().unwrap().ino())
}

fn with_driver() -> Sandbox {
    let mut sandbox = Sandbox::new().without("HEADLET_GPUS");
    sandbox.write("driver.c", include_str!("driver.c"));
    let names = format!(r#"-DTAG=\"{}\" -DWORK=\"$PWD\""#, tag(&sandbox));
    sandbox.shell(&format!("mkdir lib && cc -shared -fPIC {names} -o lib/libnvidia-ml.so.1 driver.c")).ok();
    sandbox.set("LD_LIBRARY_PATH", sandbox.path("lib"));
    sandbox
}

fn given(sandbox: &Sandbox, request: &str) -> String {
    sandbox.headlet(&["run", "--gpus", request, "-c", "echo $CUDA_VISIBLE_DEVICES"]).ok().replace(&tag(sandbox), "")
}
