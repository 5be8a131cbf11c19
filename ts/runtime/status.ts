// Where the addon leaves the results of its hottest calls, so that it need not build objects. See `hot.rs`.

export const HAS_NEWS = 0
export const IS_RESTING = 1
/** The last delivery taken. */
export const KIND = 2
export const LENGTH = 3
export const TAG = 4
export const CHARGE = 5
export const HAS_MORE = 6
/** The last status asked for. */
const STATUS_FIELDS = 7
/** Pairs of a connection's id and its notice bits. */
export const NOTICES = 13

export const NOTHING = 0
export const RECORD = 1
export const PLACED = 3
export const BATCH = 4

export const READABLE = 1
export const WRITABLE = 2
export const STATUS = 4
export const REMOTE = 8
export const IDLE = 16

/** See `Status` in `channel.rs`. */
export interface Status {
  acknowledged: number
  loansReturned: number
  peerEnded: boolean
  peerBlocked: boolean
  endAcknowledged: boolean
  closed: boolean
}

export function statusIn(mailbox: Float64Array): Status {
  return {
    acknowledged: mailbox[STATUS_FIELDS],
    loansReturned: mailbox[STATUS_FIELDS + 1],
    peerEnded: mailbox[STATUS_FIELDS + 2] !== 0,
    peerBlocked: mailbox[STATUS_FIELDS + 3] !== 0,
    endAcknowledged: mailbox[STATUS_FIELDS + 4] !== 0,
    closed: mailbox[STATUS_FIELDS + 5] !== 0,
  }
}
