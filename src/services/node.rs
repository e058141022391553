//! `headlet.v1.Node`.

use futures::StreamExt;
use tonic::Request;

use super::{Api, answer};
use crate::model::operation::Channel;
use crate::wire::{Answer, Streamed, Wire, proto};

#[tonic::async_trait]
impl proto::node_server::Node for Api {
    async fn get_info(&self, request: Request<proto::InfoRequest>) -> Answer<proto::Info> {
        let (agent, asked) = self.open(request)?;
        let mut info = if asked.without_gpu_use { agent.info_without_gpu_use().await } else { agent.info().await }?;
        let dashboard = agent.parts.identity.dashboard_url.as_ref().and_then(|url| url.split_once('='));
        if let Some((address, _)) = dashboard.filter(|_| agent.asker().is_some()) {
            let token = self.0.token_of(agent.asker(), Channel::Dashboard, false).await;
            info.dashboard_url = token.ok().map(|token| format!("{address}={token}"));
        }
        answer(Ok(info))
    }

    async fn get_disk_use(&self, request: Request<proto::DiskUseRequest>) -> Answer<proto::DiskUse> {
        let (agent, _) = self.open(request)?;
        answer(agent.disk_use().await)
    }

    async fn set_paused(&self, request: Request<proto::SetPausedRequest>) -> Answer<proto::Empty> {
        let (agent, asked) = self.open(request)?;
        match asked.at.filter(|_| asked.paused) {
            Some(at) => answer(agent.pause_at(Wire::decode(at)?).await),
            None => answer(agent.set_paused(asked.paused).await),
        }
    }

    async fn set_autostop(&self, request: Request<proto::SetAutostopRequest>) -> Answer<proto::Empty> {
        let (agent, asked) = self.open(request)?;
        let hooks = asked.replace_hooks.then_some(Wire::decode(asked.hooks)?);
        answer(agent.set_autostop(Wire::decode(asked.change.unwrap_or_default())?, hooks).await)
    }

    async fn preempted(&self, request: Request<proto::PreemptedRequest>) -> Answer<proto::Empty> {
        let (agent, _) = self.open(request)?;
        answer(agent.preempted().await)
    }

    async fn shutdown(&self, request: Request<proto::ShutdownRequest>) -> Answer<proto::Empty> {
        let (agent, _) = self.open(request)?;
        agent.asker().map_or(Ok(()), |asker| asker.check_admin("shut down"))?;
        agent.begin_shutdown();
        answer(Ok(()))
    }

    async fn reload(&self, request: Request<proto::ReloadRequest>) -> Answer<proto::ReloadBegun> {
        let (agent, asked) = self.open(request)?;
        Ok(proto::ReloadBegun { notes: agent.begin_reload(asked.keep_settings).await? }.into())
    }

    type BackupStream = Streamed<proto::BackupPiece>;

    async fn backup(&self, request: Request<proto::BackupRequest>) -> Answer<Self::BackupStream> {
        let (agent, _) = self.open(request)?;
        Ok(agent.backup().await?.map(|data| Ok(proto::BackupPiece { data: data? })).boxed().into())
    }

    async fn drain_gpu(&self, request: Request<proto::DrainGpuRequest>) -> Answer<proto::Empty> {
        let (agent, asked) = self.open(request)?;
        answer(match asked.drained {
            true => agent.drain_gpu(&asked.gpu, &asked.reason).await,
            false => agent.resume_gpu(&asked.gpu).await,
        })
    }

    async fn get_token(&self, request: Request<proto::TokenRequest>) -> Answer<proto::UserToken> {
        let (agent, asked) = self.open(request)?;
        Ok(proto::UserToken { token: self.0.token_of(agent.asker(), Channel::Port, asked.renew).await? }.into())
    }
}
