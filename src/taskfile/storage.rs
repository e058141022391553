//! Buckets and storage in `file_mounts`, and volumes.

use std::ffi::OsStr;
use std::path::Path;

use super::node::{Parsed, YamlNode};
use super::reader::TaskReader;
use super::variables::{Values, leading_name, substitute};
use crate::model::storage::{Storage, StorageMode, is_url};
use crate::model::task_spec::{Mount, TaskSpec};
use crate::model::text::OsText;
use crate::mounts::folders::name_after;

const TUNING: &[&str] = &[
    "transfers",
    "buffer_size",
    "vfs_cache_max_size",
    "vfs_cache_max_age",
    "vfs_read_ahead",
    "vfs_read_chunk_size",
    "vfs_read_chunk_streams",
    "vfs_write_back",
];
/// SkyPilot's `type`s: the size of a read, how many run at once, and how many uploads do if it may be written.
const TYPES: [(&str, &str, &str, Option<&str>); 4] = [
    ("MODEL_CHECKPOINT_RO", "32M", "16", None),
    ("MODEL_CHECKPOINT_RW", "32M", "16", Some("8")),
    ("DATASET_RO", "8M", "0", None),
    ("DATASET_RW", "8M", "0", Some("16")),
];
const DISK: &[&str] = &["disk_size", "disk_tier", "storage_type", "attach_mode"];

fn filled(node: &YamlNode, values: &Values) -> Parsed<String> {
    Ok(substitute(node, node.text()?, values)?.to_string_lossy().into_owned())
}

fn add(at: &YamlNode, storage: Storage, task: &mut TaskSpec) -> Parsed<()> {
    storage.check().map_err(|error| at.problem(error))?;
    task.storage.push(storage);
    Ok(())
}

impl TaskReader<'_> {
    /// A name or a URL.
    fn source(&self, node: &YamlNode, values: &Values) -> Parsed<String> {
        let text = node.text()?;
        let mut names = text.split('$').skip(1).map(|rest| leading_name(rest.trim_start_matches('{')));
        let is_unset = |name: &&str| !name.is_empty() && !values.contains_key(OsStr::new(name));
        // One that the file leaves to a flag is reported with the others.
        match names.find(is_unset).filter(|_| !self.options.check_only && self.missing.is_empty()) {
            Some(name) => {
                Err(node.problem(format_args!("${name} in {} has no value; pass --env {name}=VALUE", node.name())))
            }
            None => filled(node, values),
        }
    }

    /// `destination: URL`.
    pub fn download(
        &mut self,
        entry: &YamlNode,
        destination: OsText,
        values: &Values,
        task: &mut TaskSpec,
    ) -> Parsed<()> {
        add(entry, Storage::new(self.source(entry, values)?, destination, StorageMode::Copy), task)
    }

    /// `destination: {name, source, mode}`.
    pub fn storage(&mut self, map: &YamlNode, destination: OsText, values: &Values, task: &mut TaskSpec) -> Parsed<()> {
        map.only(&["name", "source", "store", "persistent", "mode", "type", "config"])?;
        self.ignore(map, &["persistent"]);
        let mut storage = Storage::new("", destination, StorageMode::Mount);
        if let Some(mode) = map.get("mode") {
            let named = filled(mode, values)?.to_lowercase().parse();
            storage.mode = named.map_err(|_| mode.expected("MOUNT, MOUNT_CACHED or COPY"))?;
        }
        self.tuning(map, values, &mut storage)?;
        let name = map.get("name").map(|name| self.source(name, values)).transpose()?.filter(|name| !name.is_empty());
        let source = map.get("source");
        if let Some(url) = source.filter(|source| filled(source, values).is_ok_and(|text| is_url(&text))) {
            return add(map, Storage { source: self.source(url, values)?, ..storage }, task);
        }
        let mut first_source = None;
        for item in source.map_or(&[][..], YamlNode::items) {
            let path = substitute(item, item.text()?, values)?;
            if is_url(&path.to_string_lossy()) {
                return Err(item.expected("one URL, or a list of local paths"));
            }
            let path = self.local(item, &path)?;
            // One source is the storage's contents, and those of a list go into it under their own names.
            let within = path.as_path().file_name().filter(|_| source.is_some_and(|source| source.text().is_err()));
            let destination = storage.destination.as_path().join(within.unwrap_or_default());
            task.mounts.push(Mount::new(path.clone(), destination.components().as_path()));
            first_source.get_or_insert(path);
        }
        storage.source = name.or_else(|| Some(name_after(first_source?.as_path()))).unwrap_or_default();
        if storage.source.is_empty() {
            self.notes.push(format!("{} has no `name`, so each job gets a new folder there", map.name()));
        } else if map.get("store").is_some() {
            self.notes.push(format!(
                "{} is a folder on this machine, whatever its `store`; for a bucket, write its URL in `source`",
                map.name()
            ));
        }
        add(map, storage, task)
    }

    fn tuning(&mut self, map: &YamlNode, values: &Values, storage: &mut Storage) -> Parsed<()> {
        if let Some(node) = map.get("type") {
            let known = TYPES.iter().find(|(name, ..)| node.text().is_ok_and(|text| text.eq_ignore_ascii_case(name)));
            let expected = || node.expected(&TYPES.map(|(name, ..)| name).join(" or "));
            let &(_, size, streams, uploads) = known.ok_or_else(expected)?;
            let options = [
                ("vfs_read_chunk_size", Some(size)),
                ("vfs_read_chunk_streams", Some(streams)),
                ("transfers", uploads),
            ];
            storage.tuning.extend(options.into_iter().filter_map(|(name, value)| Some((name.into(), value?.into()))));
            storage.read_only = uploads.is_none();
        }
        let Some(config) = map.get("config") else { return Ok(()) };
        config.only(&[DISK, &["mount", "mount_cached"]].concat())?;
        self.ignore(config, DISK);
        for options in ["mount", "mount_cached"].into_iter().filter_map(|key| config.get(key)) {
            options.only(&[TUNING, &["read_only"]].concat())?;
            storage.read_only = options.get("read_only").map_or(Ok(storage.read_only), YamlNode::boolean)?;
            for option in TUNING.iter().filter_map(|name| options.get(name)) {
                storage.tuning.insert(option.key.clone(), filled(option, values)?);
            }
        }
        Ok(())
    }

    /// `volumes`, and the two lists in which SkyPilot also takes them.
    pub fn volumes(&mut self, document: &YamlNode, values: &Values, task: &mut TaskSpec) -> Parsed<()> {
        for entry in document.get("volumes").map_or(Ok(&[][..]), YamlNode::entries)? {
            // One with a size is made for the job.
            let name =
                if entry.is_map() { entry.get("name").filter(|_| entry.get("size").is_none()) } else { Some(entry) };
            if name.is_none_or(YamlNode::is_null) && entry.get("size").is_none() {
                return Err(entry.expected("a volume's name, or a `size` for one of the job's own"));
            }
            self.volume(entry, &entry.key, name, values, task)?;
        }
        let resources = document.get("resources").and_then(|resources| resources.get("volumes"));
        for (list, name) in [(document.get("volume_mounts"), "volume_name"), (resources, "name")] {
            for item in list.map_or(&[][..], YamlNode::items) {
                let path = item.get("path").ok_or_else(|| item.expected("a list, each with a `path`"))?;
                self.volume(item, path.text()?, item.get(name), values, task)?;
            }
        }
        Ok(())
    }

    fn volume(
        &self,
        at: &YamlNode,
        path: &str,
        name: Option<&YamlNode>,
        values: &Values,
        task: &mut TaskSpec,
    ) -> Parsed<()> {
        let parts = name.into_iter().chain(at.get("sub_path").filter(|_| name.is_some()));
        let source = parts.map(|part| self.source(part, values)).collect::<Parsed<Vec<_>>>()?.join("/");
        let destination = self.expand_home(at, &substitute(at, path, values)?)?;
        add(at, Storage::new(source, Path::new(&destination), StorageMode::Mount), task)
    }
}
