//! The last step: delivers cached writes, unmounts, and removes the work folder unless it holds what was not delivered.
//!
//! It may run after a killed worker, after a reboot, or twice, so it goes by what it finds on the disk.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::path::Path;
use std::time::{Duration, Instant};

use super::bucket::{ATTENDANT, Bucket, CACHE, LOG, MOUNT_POINT, MOUNTED, Mounted};
use super::cache::{self, Unsent};
use super::plan::{MountPlan, PREPARED, Place, Source, read_json};
use super::prepare::{HOLDER, folder_of};
use super::remote::{Remote, shown};
use super::{claims, copies, points};
use crate::model::error::{Doing, Error, Result};
use crate::model::task::Closing;
use crate::model::text::counted;
use crate::process::{attendant, clock, machine};

/// Says how to send what is kept.
pub const INSTRUCTIONS: &str = "UNSENT.txt";
/// A file that something still holds open would never go.
const LONGEST_WAIT: Duration = Duration::from_secs(600);
const PATIENCE: Duration = Duration::from_secs(10);

pub fn is_cut_short() -> bool {
    std::env::var_os(Closing::CUT_SHORT).is_some()
}

pub fn run() -> Result<i32> {
    let plan = MountPlan::read()?;
    let work = plan.work.as_path();
    // A new agent may start this step while the last one's is still at it.
    let _turn = File::open(work)
        .inspect(|folder| _ = if is_cut_short() { folder.try_lock().is_ok() } else { folder.lock().is_ok() });
    // If it could not be made, nothing was mounted.
    let is_absent = |kind| matches!(kind, ErrorKind::NotFound | ErrorKind::NotADirectory | ErrorKind::PermissionDenied);
    if fs::metadata(work).is_err_and(|error| is_absent(error.kind())) {
        return Ok(0);
    }
    let mut problems = String::new();
    for (number, place) in plan.places.iter().enumerate() {
        let folder = folder_of(number, &plan);
        if matches!(place.source, Source::Remote(_))
            && folder.exists()
            && let Err(problem) = close_bucket(&plan, place, &folder)
        {
            problems += &format!("headlet: {problem}\n");
        }
    }
    give_back_paths(&plan);
    copies::close_all(&plan);
    if !problems.is_empty() {
        let problems = plan.masked(&problems);
        plan.mask_work_folder();
        eprint!("{problems}");
        let _ = fs::write(plan.in_work(INSTRUCTIONS), problems);
        return Ok(1);
    }
    if let Err(error) = crate::snapshot::remove(work) {
        eprintln!("headlet: cannot remove {}: {error}", work.display());
    }
    Ok(0)
}

/// A job that waits for its turn must not find this one's mount points, so those go before the locks do. Links can go
/// only after them, and the folders that were made for links only after that.
fn give_back_paths(plan: &MountPlan) {
    let release = || {
        if let Err(error) = points::release(plan) {
            eprintln!("headlet: cannot remove the job's mount points: {error}");
        }
    };
    if plan.prepared().is_ok_and(|prepared| !prepared.uses_links) {
        release();
    }
    attendant::stop(&plan.in_work(HOLDER), PATIENCE);
    claims::give_up_all(plan);
    release();
}

fn close_bucket(plan: &MountPlan, place: &Place, folder: &Path) -> Result<()> {
    let mounted: Option<Result<Mounted>> =
        Some(folder.join(MOUNTED)).filter(|file| file.exists()).map(|file| read_json(&file));
    let unsent = |mounted: &Mounted| cache::unsent(&folder.join(CACHE), mounted.cache_root.as_path());
    if let Some(Ok(mounted)) = mounted.as_ref().filter(|_| !is_cut_short()) {
        wait_for_rclone(folder, place, || unsent(mounted).unwrap_or_default());
    }
    attendant::stop(&folder.join(ATTENDANT), PATIENCE);
    unmount(plan, &folder.join(MOUNT_POINT))?;
    if times_logged(folder, "no space left on device") > 0 {
        eprintln!("headlet: the disk of {} was full; the setting `storage` puts the cache on another", plan.root);
    }
    let mounted = match mounted {
        // The task starts only once that file is whole.
        None => return Ok(()),
        Some(Err(_)) if !plan.in_work(PREPARED).exists() => return Ok(()),
        Some(mounted) => mounted?,
    };
    let mut bucket = Bucket { plan, remote: mounted.remote.clone() };
    if let Source::Remote(url) = &place.source
        && *url != bucket.remote.url
    {
        // An earlier run of this step has masked the file.
        bucket.remote = Remote::of(url, plan)?;
    }
    // The cache is not synced.
    let is_sound = machine::boot_id().is_ok_and(|boot| boot == mounted.boot);
    let url = plan.masked(shown(&bucket.remote.url));
    let (whole, partial) = (folder.join("unsent"), folder.join("partial"));
    let action = format!("collect the writes to {url} in {}", folder.display());
    for Unsent { file, name, is_whole, .. } in unsent(&mounted).doing(&action)? {
        let to = if is_whole && is_sound { whole.join(name) } else { partial.join(name) };
        to.parent().map_or(Ok(()), fs::create_dir_all).and_then(|()| fs::rename(file, &to)).doing(&action)?;
    }
    let _ = fs::remove_dir_all(folder.join(CACHE));
    let mut problems = Vec::new();
    if whole.exists() {
        let advice = format!("to send what has not reached {url}, run: {}", bucket.upload_command(&whole));
        let upload = || {
            eprintln!("headlet: uploading {} to {url}", counted(files_in(&whole), "file"));
            bucket.upload(&whole).unwrap_or(false)
        };
        if (!is_cut_short() && !upload()) || files_in(&whole) > 0 {
            problems.push(advice);
        }
    }
    if partial.exists() {
        problems.push(format!(
            "the files in {} were not sent to {url}, since they may be half written or have gaps; check them by hand",
            partial.display()
        ));
    }
    if problems.is_empty() { Ok(()) } else { Err(Error::invalid(problems.join("; "))) }
}

/// The mount is left to finish for as long as it does well. After a failure it would try again for ever.
fn wait_for_rclone(folder: &Path, place: &Place, unsent: impl Fn() -> Vec<Unsent>) {
    let Some(rclone) = attendant::find(&folder.join(ATTENDANT)) else { return };
    let logged = |words| times_logged(folder, words);
    let (errors, began) = (logged(" ERROR "), Instant::now());
    // Otherwise its next try may be minutes away, and only what it alone can complete is worth a wait.
    let is_prompt = logged("failed to upload") == 0 && !place.tuning.contains_key("vfs_write_back");
    let is_awaited = |file: &Unsent| match file.is_whole {
        true => is_prompt && began.elapsed() < LONGEST_WAIT,
        false => {
            (clock::wall().as_micros() / 1_000_000).abs_diff(file.changed as u64) < LONGEST_WAIT.as_secs()
                || began.elapsed() < PATIENCE
        }
    };
    let mut pause = Duration::from_millis(20);
    while rclone.is_alive() && unsent().iter().any(is_awaited) && logged(" ERROR ") == errors {
        std::thread::sleep(pause);
        pause = (pause * 2).min(Duration::from_millis(500));
    }
}

fn times_logged(folder: &Path, words: &str) -> usize {
    memchr::memmem::find_iter(&fs::read(folder.join(LOG)).unwrap_or_default(), words).count()
}

/// Returns only once the mount point is gone, so that nothing later can delete through it.
fn unmount(plan: &MountPlan, point: &Path) -> Result<()> {
    let remove =
        || fs::remove_dir(point).or_else(|error| if error.kind() == ErrorKind::NotFound { Ok(()) } else { Err(error) });
    for program in ["fusermount3", "fusermount"] {
        if remove().is_err() {
            let _ = plan.tool(program).arg("-uzq").arg(point).status();
        }
    }
    remove().doing(format_args!("unmount {}", point.display()))
}

fn files_in(folder: &Path) -> usize {
    let entries = ignore::WalkBuilder::new(folder).standard_filters(false).build().flatten();
    entries.filter(|entry| entry.file_type().is_some_and(|kind| !kind.is_dir())).count()
}
