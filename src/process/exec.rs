//! A new process's last moves before its program: all that looks at its user's paths, any of which can hang.
//!
//! It may share its parent's memory meanwhile. So everything is prepared beforehand, and it only makes system calls,
//! through rustix, which leaves `errno` alone.

use std::ffi::{CStr, CString, c_char};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use rustix::fs::{Access, FileType, Mode, access, mkdir, stat};
use rustix::io::Errno;

use super::inheritance::ChildSettings;
use super::program::{DEFAULT_PATH, Start};
use super::{MARKER, sys};
use crate::model::task::Step;

/// Texts as `execve` takes them.
pub struct Texts {
    /// Each ends with its NUL. This never changes, since the pointers lead into it.
    bytes: Vec<u8>,
    pointers: Vec<*const c_char>,
}

impl Texts {
    fn new<'a>(texts: impl Iterator<Item = &'a CStr>) -> Self {
        let (mut bytes, mut starts) = (Vec::new(), Vec::new());
        for text in texts {
            starts.push(bytes.len());
            bytes.extend_from_slice(text.to_bytes_with_nul());
        }
        let pointers = starts.into_iter().map(|start| bytes[start..].as_ptr().cast()).chain([std::ptr::null()]);
        Self { pointers: pointers.collect(), bytes }
    }

    /// Leaves out the text that begins like this. It allocates nothing.
    fn remove(&mut self, beginning: &[u8]) {
        let Self { bytes, pointers } = self;
        pointers.retain(|text| text.is_null() || !bytes[text.addr() - bytes.as_ptr().addr()..].starts_with(beginning));
    }

    /// The last pointer is null.
    pub fn as_ptr(&self) -> *const *const c_char {
        self.pointers.as_ptr()
    }
}

/// Why a program never began.
#[derive(Debug, Clone, Copy)]
pub enum NoExec {
    Directory(Errno),
    NotOnPath { is_in_directory: bool },
    Program(Errno),
}

/// A temporary folder of the caller's, which is made again if it is gone. Failing that, programs use their default.
struct TemporaryFolder {
    /// Its variable, with the `=`.
    variable: String,
    /// The folder itself comes first.
    ancestors: Vec<CString>,
}

pub struct Exec {
    cwd: CString,
    name: CString,
    /// The search path, unless the name is a path itself.
    search_path: Option<Vec<u8>>,
    argv: Texts,
    /// For a script without a `#!` line: `sh`, a place for the script, and the arguments.
    script_argv: Texts,
    env: Texts,
    folders: Vec<TemporaryFolder>,
    settings: ChildSettings,
}

fn c_path(path: &Path) -> io::Result<CString> {
    Ok(CString::new(path.as_os_str().as_bytes())?)
}

impl Exec {
    pub fn new(step: &Step, with: &Start<'_>, folder_variables: &[String]) -> io::Result<Self> {
        let argv = step.argv.iter().map(|argument| CString::new(argument.as_bytes())).collect::<Result<Vec<_>, _>>()?;
        let (name, arguments) = argv.split_first().ok_or(io::ErrorKind::InvalidInput)?;
        let is_marker = |entry: &[u8]| entry.strip_prefix(MARKER.as_bytes()).is_some_and(|rest| rest.starts_with(b"="));
        let inherited = step.env.entries().filter(|entry| !is_marker(entry));
        let mut folders = Vec::new();
        for variable in folder_variables {
            if let Some(folder) = step.env.get(variable).map(Path::new).filter(|folder| folder.is_absolute()) {
                let ancestors = folder.ancestors().map(c_path).collect::<io::Result<_>>()?;
                folders.push(TemporaryFolder { variable: format!("{variable}="), ancestors });
            }
        }
        let search_path = || step.env.get("PATH").unwrap_or(DEFAULT_PATH.as_ref()).as_bytes().to_vec();
        Ok(Self {
            cwd: c_path(with.cwd)?,
            name: name.clone(),
            search_path: (!name.as_bytes().contains(&b'/')).then(search_path),
            argv: Texts::new(argv.iter().map(CString::as_c_str)),
            script_argv: Texts::new([c"sh", name].into_iter().chain(arguments.iter().map(CString::as_c_str))),
            env: Texts::new(inherited.flat_map(CStr::from_bytes_until_nul).chain([with.marker])),
            folders,
            settings: with.settings.clone(),
        })
    }

    /// Replaces this process with the program, as a shell would find it. Returns only if it cannot.
    pub fn run(&mut self) -> NoExec {
        let _ = sys::unblock_signals();
        self.restore_folders();
        if let Err(error) = rustix::process::chdir(self.cwd.as_c_str()) {
            return NoExec::Directory(error);
        }
        self.settings.apply();
        let mut room = [0; libc::PATH_MAX as usize];
        let Some(program) = self.find(&mut room).and_then(|()| CStr::from_bytes_until_nul(&room).ok()) else {
            return NoExec::NotOnPath { is_in_directory: is_file(&self.name) };
        };
        match sys::execve(program, &self.argv, &self.env) {
            Errno::NOEXEC => {
                self.script_argv.pointers[1] = program.as_ptr();
                NoExec::Program(sys::execve(c"/bin/sh", &self.script_argv, &self.env))
            }
            error => NoExec::Program(error),
        }
    }

    fn restore_folders(&mut self) {
        for TemporaryFolder { variable, ancestors } in &self.folders {
            let missing = ancestors.iter().take_while(|path| access(path.as_c_str(), Access::EXISTS).is_err()).count();
            let mut made = ancestors[..missing].iter().rev().map(|path| mkdir(path.as_c_str(), Mode::RWXU));
            if made.any(|result| result.is_err_and(|error| error != Errno::EXIST)) {
                self.env.remove(variable.as_bytes());
            }
        }
    }

    /// Writes the program's path into `room`.
    fn find(&self, room: &mut [u8]) -> Option<()> {
        let name = self.name.as_bytes_with_nul();
        let Some(search_path) = &self.search_path else { return join(b"", name, room).map(drop) };
        let is_program = |path: &CStr| access(path, Access::EXEC_OK).is_ok() && is_file(path);
        let mut directories = search_path.split(|&byte| byte == b':');
        directories.any(|directory| join(directory, name, room).is_some_and(is_program)).then_some(())
    }
}

fn is_file(path: &CStr) -> bool {
    stat(path).is_ok_and(|found| FileType::from_raw_mode(found.st_mode).is_file())
}

fn join<'a>(directory: &[u8], name: &[u8], room: &'a mut [u8]) -> Option<&'a CStr> {
    let slash: &[u8] = if directory.is_empty() { b"" } else { b"/" };
    let mut rest = &mut *room;
    for part in [directory, slash, name] {
        rest.split_off_mut(..part.len())?.copy_from_slice(part);
    }
    CStr::from_bytes_until_nul(room).ok()
}
