//! iceoryx2's publish and subscribe, one service each way, polling without pause.

use anyhow::Result;
use iceoryx2::prelude::*;

use crate::member::Member;
use crate::payload::Stamp;

pub async fn serve(mut member: Member) -> Result<()> {
    set_log_level(LogLevel::Error);
    let node = NodeBuilder::new().create::<ipc::Service>()?;
    let ours = std::process::id().to_string();
    let theirs = String::from_utf8(member.swap_addresses(&ours).await?)?;
    let service = |process: &str| -> Result<_> {
        let name = format!("ucx-comm/compare/{process}").as_str().try_into()?;
        Ok(node.service_builder(&name).publish_subscribe::<[u8]>().open_or_create()?)
    };
    let (outgoing, incoming) = (service(&ours)?, service(&theirs)?);

    while let Some(work) = member.next_work().await? {
        let subscriber = incoming.subscriber_builder().create()?;
        // By default it would reserve dozens of samples, and only one is ever on loan.
        let publisher = outgoing
            .publisher_builder()
            .initial_max_slice_len(work.size)
            .override_sample_preallocation(|_| 1)
            .create()?;
        let mut stamp = Stamp::new(work.touch);
        while member.again().await? {
            for sending in [member.role.leads, !member.role.leads] {
                if sending {
                    // SAFETY: the segment starts out zeroed, so its bytes are always initialized.
                    let mut sample =
                        unsafe { publisher.loan_slice_uninit(work.size)?.assume_init() };
                    stamp.write(sample.payload_mut());
                    sample.send()?;
                    continue;
                }
                let sample = loop {
                    if let Some(sample) = subscriber.receive()? {
                        break sample;
                    }
                };
                stamp.read(sample.payload())?;
            }
        }
        member.outcome.path = Some("lent".into());
    }
    Ok(())
}
