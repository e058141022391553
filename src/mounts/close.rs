//! The last step: delivers cached writes, unmounts, and removes the work folder unless it holds what was not delivered.
//!
//! It may run after a killed worker, after a reboot, or twice, so it goes by what it finds on the disk.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use super::bucket::{self, ATTENDANT, Bucket, CACHE, LOG, MOUNT_POINT, MOUNTED, Mounted};
use super::cache::{self, Unsent};
use super::conflicts::{CLASHED, Outgoing, Referee};
use super::control::RemoteControl;
use super::courier::{self, COURIER};
use super::plan::{MountPlan, PREPARED, Source, read_json};
use super::prepare::{HOLDER, folder_of};
use super::remote::{Remote, shown};
use super::renames::RenameLog;
use super::{claims, copies, journal, points};
use crate::model::error::{Doing, Error, Result};
use crate::model::task::Closing;
use crate::model::text::{counted, some_of};
use crate::process::patience::Patience;
use crate::process::{attendant, machine, tree};

/// Says what to do with what is kept.
pub const INSTRUCTIONS: &str = "UNSENT.txt";
/// In a mount's folder, what has not reached the bucket: whole files, those that may be damaged, and those that would
/// replace another's.
const UNSENT: &str = "unsent";
const PARTIAL: &str = "partial";
const CONFLICTING: &str = "conflicting";

/// For what only takes things down. A forced cancel has a few seconds for all of it.
fn patience(seconds: u64, what: &'static str) -> Patience {
    Patience::seconds(if is_cut_short() { 2 } else { seconds }, what)
}

fn stop(attendant: &Path) {
    attendant::stop(attendant, patience(10, "an attendant").limit);
}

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
        if let Source::Remote(url) = &place.source
            && folder_of(number, &plan).exists()
            && let Err(problem) = close_bucket(&plan, number, url)
        {
            problems += &format!("headlet: {problem}\n");
        }
    }
    journal::remove_if_unused(&plan);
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
    // They may be on a file system that hangs.
    let tidy = |work: fn(&MountPlan) -> io::Result<()>| {
        let plan = plan.clone();
        if let Err(error) =
            patience(30, "their file system, or a job that uses it,").call(move || work(&plan)).flatten()
        {
            eprintln!("headlet: cannot remove the job's mount points: {error}");
        }
    };
    if plan.prepared().is_ok_and(|prepared| !prepared.uses_links) {
        tidy(points::release);
    }
    stop(&plan.in_work(HOLDER));
    tidy(|plan| {
        claims::give_up_all(plan);
        points::release(plan)
    });
}

fn close_bucket(plan: &MountPlan, number: usize, url: &str) -> Result<()> {
    let folder = &folder_of(number, plan);
    let mounted: Option<Result<Mounted>> =
        Some(folder.join(MOUNTED)).filter(|file| file.exists()).map(|file| read_json(&file));
    let is_sending = matches!(mounted, Some(Ok(_))) && !is_cut_short();
    // It must outlast the attendants.
    let _journal = is_sending.then(|| journal::hold(plan));
    if is_sending && let Err(error) = wait_for_courier(plan, number) {
        eprintln!("headlet: the upload to {} stands still: {error}", plan.masked(shown(url)));
    }
    stop(&folder.join(COURIER));
    stop(&folder.join(ATTENDANT));
    unmount(plan, &folder.join(MOUNT_POINT))?;
    if times_logged(folder, "no space left on device") > 0 {
        eprintln!("headlet: the disk of {} was full; the setting `storage` puts the cache on another", plan.root);
    }
    let mut mounted = match mounted {
        // The task starts only once that file is whole.
        None => return Ok(()),
        Some(Err(_)) if !plan.in_work(PREPARED).exists() => return Ok(()),
        Some(mounted) => mounted?,
    };
    if url != mounted.remote.url {
        // An earlier run of this step has masked the file.
        mounted.remote = Remote::of(url, plan)?;
    }
    let bucket = Bucket { plan, remote: mounted.remote.clone() };
    let url = plan.masked(shown(url));
    if is_sending {
        let referee = RemoteControl::of(folder, bucket::answer_patience(plan))
            .and_then(|control| Referee::new(plan, folder, &mounted, control));
        if let Err(error) = referee.and_then(|mut referee| referee.check_renames(|_| false, true)) {
            eprintln!("headlet: cannot check the job's renames in {url}: {error}");
        }
    }
    let files = collect(folder, &mounted).doing(format_args!("collect the writes to {url} in {}", folder.display()))?;
    if is_sending
        && !files.is_empty()
        && let Err(error) = send(&bucket, folder, &mounted, &files)
    {
        eprintln!("headlet: cannot upload to {url}: {}", plan.masked(&error.to_string()));
    }
    let mut problems = Vec::new();
    if let Ok(names) = fs::read_to_string(folder.join(CLASHED)) {
        problems.push(format!(
            "this job renamed a file to {} in {url}, which another job had written since this one began or which was \
             still being uploaded, so the bucket has only one of the two versions; rename to a name that is not in use",
            some_of(Vec::from_iter(names.lines()).iter())
        ));
    }
    for kind in [CONFLICTING, PARTIAL, UNSENT] {
        let kept = folder.join(kind);
        let files = files_in(&kept);
        let names = some_of(files.iter().map(|name| name.display()));
        let why = match kind {
            CONFLICTING => {
                "another writer or a rename changed the bucket's copy while this job ran; merge the two by hand".into()
            }
            PARTIAL => "what is here may be half written or have gaps; check it by hand".into(),
            _ => format!("the upload did not complete; to send it, run: {}", bucket.upload_command(&kept)),
        };
        if !files.is_empty() {
            problems.push(format!("{names} did not reach {url}, and can be found in {}: {why}", kept.display()));
        }
    }
    if problems.is_empty() { Ok(()) } else { Err(Error::invalid(problems.join("\nheadlet: "))) }
}

/// The mount is left to finish for as long as it moves.
fn wait_for_courier(plan: &MountPlan, number: usize) -> io::Result<()> {
    let folder = folder_of(number, plan);
    let Some(rclone) = attendant::find(&folder.join(ATTENDANT)) else { return Ok(()) };
    if attendant::find(&folder.join(COURIER)).is_none() {
        courier::start(plan, number)?;
    }
    let Some(courier) = attendant::find(&folder.join(COURIER)) else { return Ok(()) };
    let control = RemoteControl::of(&folder, bucket::answer_patience(plan))?;
    let (mut progress, mut work_done) = (bucket::upload_patience(plan).progress(), None);
    loop {
        // One that has only just started would miss it.
        courier.signal(courier::FINISH);
        courier.wait(Some(Instant::now() + Duration::from_millis(500)));
        if !courier.is_alive() || !rclone.is_alive() {
            return Ok(());
        }
        work_done = control.work_done().ok().or(work_done);
        // Before it sends a large file, rclone reads it all for its checksum.
        let read = tree::traffic(rclone.id.pid).flatten().map(|io| io.rchar).sum::<u64>() >> 24;
        progress.note((work_done, read))?;
    }
}

/// Empties the cache of a mount that is over, and returns the whole files that wait to be sent.
fn collect(folder: &Path, mounted: &Mounted) -> io::Result<Vec<Outgoing>> {
    // The cache is not synced.
    let is_sound = machine::boot_id().is_ok_and(|boot| boot == mounted.boot);
    let mut bases = std::collections::HashMap::new();
    let mut renames = RenameLog::open(&folder.join(LOG))?;
    renames.catch_up()?;
    for Unsent { file, name, is_whole, base } in cache::unsent(&folder.join(CACHE), mounted.cache_root.as_path())? {
        if is_sound && renames.is_obsolete(&name.to_string_lossy(), &file) {
            continue;
        }
        move_to(&file, &folder.join(if is_whole && is_sound { UNSENT } else { PARTIAL }).join(&name))?;
        bases.insert(name, base);
    }
    let _ = fs::remove_dir_all(folder.join(CACHE));
    let outgoing = |name: PathBuf| Outgoing {
        file: folder.join(UNSENT).join(&name),
        base: bases.remove(&name).flatten(),
        name: name.to_string_lossy().into(),
    };
    Ok(files_in(&folder.join(UNSENT)).into_iter().map(outgoing).collect())
}

/// Does the courier's work without the mount.
fn send(bucket: &Bucket<'_>, folder: &Path, mounted: &Mounted, files: &[Outgoing]) -> io::Result<()> {
    let referee = bucket.with_control(folder, |control| {
        let mut referee = Referee::new(bucket.plan, folder, mounted, control)?;
        let patience = Patience { what: "a job that is sending the same file", ..bucket::upload_patience(bucket.plan) };
        let mut waiting = patience.progress();
        // They are sorted, so two jobs cannot each wait for the other.
        for Outgoing { name, .. } in files {
            while !referee.take_turn(name) {
                waiting.note(name)?;
                std::thread::sleep(Duration::from_millis(50));
            }
        }
        for (may_send, Outgoing { name, file, .. }) in referee.judge(files).into_iter().zip(files) {
            if !may_send? {
                move_to(file, &folder.join(CONFLICTING).join(name))?;
                referee.end_turn(name, false);
            }
        }
        Ok(referee)
    })?;
    let allowed: Vec<&Outgoing> = files.iter().filter(|outgoing| outgoing.file.exists()).collect();
    if !allowed.is_empty() {
        let url = bucket.plan.masked(shown(&bucket.remote.url));
        eprintln!("headlet: uploading {} to {url}", counted(allowed.len(), "file"));
        bucket.upload(&folder.join(UNSENT)).map_err(io::Error::other)?;
    }
    for Outgoing { name, file, .. } in allowed {
        referee.end_turn(name, !file.exists());
    }
    Ok(())
}

fn move_to(file: &Path, to: &Path) -> io::Result<()> {
    to.parent().map_or(Ok(()), fs::create_dir_all).and_then(|()| fs::rename(file, to))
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
            let _ = patience(10, "fusermount").status(plan.tool(program).arg("-uzq").arg(point));
        }
    }
    remove().doing(format_args!("unmount {}", point.display()))
}

/// By their paths within it, sorted.
fn files_in(folder: &Path) -> Vec<PathBuf> {
    let entries =
        ignore::WalkBuilder::new(folder).standard_filters(false).sort_by_file_name(Ord::cmp).build().flatten();
    let files = entries.filter(|entry| entry.file_type().is_some_and(|kind| !kind.is_dir()));
    files.filter_map(|entry| Some(entry.path().strip_prefix(folder).ok()?.into())).collect()
}
