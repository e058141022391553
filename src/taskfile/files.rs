//! `workdir` and `file_mounts`. Nothing here looks at the disk.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use super::node::{Parsed, YamlNode};
use super::reader::TaskReader;
use super::variables::{Values, substitute, values};
use crate::model::storage::is_url;
use crate::model::task_spec::{Mount, TaskSpec, Workdir};
use crate::model::text::OsText;

impl TaskReader<'_> {
    pub fn files(&mut self, document: &YamlNode, task: &mut TaskSpec) -> Parsed<()> {
        // A sweep's variables become `{NAME}`, which each element fills in.
        let swept = self.options.swept.iter().map(|name| (name, format!("{{{name}}}"))).collect();
        let (env, secrets) = (task.env.overlaid(&swept), task.secrets.clone());
        let values = &values(&env, &secrets);
        task.workdir = document.get("workdir").map(|node| self.workdir(node, values)).transpose()?;
        for entry in document.get("file_mounts").map_or(Ok(&[][..]), YamlNode::entries)? {
            let destination = substitute(entry, &entry.key, values)?;
            if destination.as_encoded_bytes().ends_with(b"/") && !entry.is_map() {
                return Err(entry.problem(format_args!("{} ends in a slash; name the copy itself", entry.name())));
            }
            let destination = self.expand_home(entry, &destination)?.into();
            match (!entry.is_map()).then(|| substitute(entry, entry.text()?, values)).transpose()? {
                None => self.storage(entry, destination, values, task)?,
                Some(url) if is_url(&url.to_string_lossy()) => self.download(entry, destination, values, task)?,
                Some(source) => task.mounts.push(Mount { source: self.local(entry, &source)?, destination }),
            }
        }
        self.volumes(document, values, task)
    }

    fn workdir(&self, node: &YamlNode, values: &Values) -> Parsed<Workdir> {
        if !node.is_map() {
            let path = substitute(node, node.text()?, values)?;
            if is_url(&path.to_string_lossy()) {
                return Err(node.expected("a local directory, or `url:` on the next line for a git repository"));
            }
            return self.local(node, &path).map(Workdir::Path);
        }
        node.only(&["url", "ref"])?;
        let filled =
            |node: &YamlNode| substitute(node, node.text()?, values).map(|text| text.to_string_lossy().into_owned());
        let url = node.get("url").ok_or_else(|| node.expected("a `url`"))?;
        Ok(Workdir::Git { url: filled(url)?, reference: node.get("ref").map(filled).transpose()? })
    }

    pub fn local(&self, at: &YamlNode, path: &OsStr) -> Parsed<OsText> {
        let path = std::path::absolute(self.options.base_dir.join(self.expand_home(at, path)?)).map_err(|cause| {
            at.problem(format_args!("cannot tell where {} is ({cause}); write it in full", at.name()))
        })?;
        Ok(path.components().collect::<PathBuf>().into())
    }

    pub fn expand_home(&self, at: &YamlNode, path: &OsStr) -> Parsed<PathBuf> {
        if path.is_empty() {
            return Err(at.expected("a path"));
        }
        match (Path::new(path).strip_prefix("~"), &self.options.home_dir) {
            (Ok(rest), Some(home)) => Ok(home.components().chain(rest.components()).collect()),
            (Ok(_), None) if !self.options.check_only => {
                Err(at.problem("there is no home directory for ~ to stand for; set HOME, or write the path in full"))
            }
            _ => Ok(path.into()),
        }
    }
}
