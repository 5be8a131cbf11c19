/** The calls of one method at its server, or of one server at its client. */
export interface CallCounts {
  running: number
  /** Not yet sent, or not yet started. */
  waiting: number
  succeeded: number
  /** A call that was cancelled or has timed out counts too, as does a stream that its reader has left early. */
  failed: number
}

/** @internal */
export function noCalls(): CallCounts {
  return { running: 0, waiting: 0, succeeded: 0, failed: 0 }
}
