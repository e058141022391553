//! Telling the files that a container made from those that others made meanwhile. The kernel does not record that.

use std::ops::Range;

const SET_GROUP: u32 = 0o2000;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Claim {
    None,
    /// Unless another container has the folder too.
    Likely,
    Sure,
}

#[derive(Debug, Clone, Copy)]
pub struct Facts {
    pub uid: u32,
    pub gid: u32,
    pub mode: u32,
    /// Whether it was made since the container was.
    pub is_new: bool,
    /// Whether its content is dated before that, as when `tar` or `cp -a` has kept its time and its owner.
    pub is_backdated: bool,
}

pub struct Writer {
    pub uid: u32,
    /// Docker's root has the user's group, which marks its files.
    pub gid: u32,
    /// For a rootless podman: the only uids that it can give a file, but for the user's.
    pub subordinate_uids: Option<Vec<Range<u64>>>,
}

impl Writer {
    /// `within` is the claim on the file's folder. In headlet's own storage nothing but jobs writes.
    pub fn claim(&self, file: Facts, folder: Facts, within: Claim, is_in_storage: bool) -> Claim {
        let likely_if = |holds| if holds { Claim::Likely } else { Claim::None };
        if !file.is_new || file.uid == self.uid {
            return Claim::None;
        }
        if let Some(uids) = &self.subordinate_uids {
            return likely_if(uids.iter().any(|range| range.contains(&file.uid.into())));
        }
        let is_users = folder.uid == self.uid || within != Claim::None;
        let others_may_write = folder.mode & 0o002 != 0 || (folder.mode & 0o020 != 0 && folder.gid != self.gid);
        let is_unpacked = file.is_backdated && (within != Claim::None || (is_users && !others_may_write));
        match file.uid {
            // Users may share their first group, too.
            0 if file.gid == self.gid && is_users => Claim::Sure,
            0 if file.gid == self.gid || (folder.mode & SET_GROUP != 0 && file.gid == folder.gid) => Claim::Likely,
            0 => likely_if(is_unpacked),
            _ => likely_if(is_unpacked || is_in_storage || (within != Claim::None && !others_may_write)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const DOCKER: Writer = Writer { uid: 7, gid: 70, subordinate_uids: None };
    const OWN: Facts = Facts { uid: 7, gid: 70, mode: 0o775, is_new: false, is_backdated: true };
    const PUBLIC: Facts = Facts { uid: 0, gid: 0, mode: 0o1777, ..OWN };

    fn new(uid: u32, gid: u32) -> Facts {
        Facts { uid, gid, mode: 0o644, is_new: true, is_backdated: false }
    }

    fn claim(file: Facts, folder: Facts) -> Claim {
        DOCKER.claim(file, folder, Claim::None, false)
    }

    #[test]
    fn roots_file_is_the_jobs_only_if_it_is_new_and_has_the_users_group() {
        assert_eq!(claim(new(0, 70), OWN), Claim::Sure);
        assert_eq!(claim(new(0, 70), PUBLIC), Claim::Likely);
        assert_eq!(claim(Facts { is_new: false, ..new(0, 70) }, OWN), Claim::None);
        assert_eq!(claim(new(0, 0), OWN), Claim::None);
        assert_eq!(claim(new(0, 9), Facts { gid: 9, mode: 0o2775, ..PUBLIC }), Claim::Likely);
    }

    #[test]
    fn an_archives_owner_counts_only_where_that_user_cannot_write() {
        let unpacked = Facts { is_backdated: true, ..new(8, 80) };
        assert_eq!(claim(unpacked, OWN), Claim::Likely);
        assert_eq!(claim(unpacked, PUBLIC), Claim::None);
        assert_eq!(claim(unpacked, Facts { gid: 9, ..OWN }), Claim::None);
        assert_eq!(claim(new(8, 80), OWN), Claim::None);
    }

    #[test]
    fn podman_made_only_what_its_other_users_own() {
        let podman = Writer { subordinate_uids: Some(vec![100..200, 300..400]), ..DOCKER };
        let claims = [150, 0, 8].map(|uid| podman.claim(new(uid, 70), OWN, Claim::None, true));
        assert_eq!(claims, [Claim::Likely, Claim::None, Claim::None]);
    }
}
