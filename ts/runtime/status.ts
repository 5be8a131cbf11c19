import { Slot } from '../binding'

/** What a connection's calls wait for. The crate's `Status` describes each field. */
export interface Status {
  acknowledged: number
  zeroCopyCompleted: number
  peerEnded: boolean
  peerBlocked: boolean
  endAcknowledged: boolean
  closed: boolean
}

export function readStatus(results: Float64Array): Status {
  return {
    acknowledged: results[Slot.Acknowledged],
    zeroCopyCompleted: results[Slot.ZeroCopyCompleted],
    peerEnded: results[Slot.PeerEnded] !== 0,
    peerBlocked: results[Slot.PeerBlocked] !== 0,
    endAcknowledged: results[Slot.EndAcknowledged] !== 0,
    closed: results[Slot.Closed] !== 0,
  }
}
