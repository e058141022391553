//! An admin's calls.

use futures::{Stream, StreamExt};

use super::{Client, decoded};
use crate::model::error::Result;
use crate::wire::proto;

impl Client {
    /// Gives no more jobs this GPU.
    pub async fn drain_gpu(&self, gpu: &str, reason: &str) -> Result<()> {
        let request = proto::DrainGpuRequest { gpu: gpu.into(), drained: true, reason: reason.into() };
        decoded(self.node().drain_gpu(request).await)
    }

    /// Hands out a drained GPU again.
    pub async fn resume_gpu(&self, gpu: &str) -> Result<()> {
        decoded(self.node().drain_gpu(proto::DrainGpuRequest { gpu: gpu.into(), ..Default::default() }).await)
    }

    /// Has `headlet agent` check its settings, and then stop and start with them, or with the present ones if
    /// `keep_settings`. Returns before it stops, with notes for the admin. Running jobs go on.
    pub async fn begin_reload(&self, keep_settings: bool) -> Result<Vec<String>> {
        Ok(self.node().reload(proto::ReloadRequest { keep_settings }).await?.into_inner().notes)
    }

    /// The bytes of a file for `headlet restore`, in pieces.
    pub async fn backup(&self) -> Result<impl Stream<Item = Result<Vec<u8>>> + use<>> {
        let pieces = self.node().backup(proto::BackupRequest {}).await?.into_inner();
        Ok(pieces.map(|piece| Ok(piece?.data)))
    }
}
