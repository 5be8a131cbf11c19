import { watchDeadline } from '../common/deadline'
import type { Address, Deadline } from '../common/types'

/** How long calls under way get, unless the caller of `close` says otherwise. */
const DEFAULT_CLOSE_MS = 10_000

/**
 * Waits for a close that is under way. At the deadline it calls `giveUp`, which must make the close finish. Resolves
 * with the reason for that, if it came to it.
 */
export async function closeBy(
  closing: Promise<void>,
  deadline: Deadline,
  address: Address,
  giveUp: (reason: unknown) => void,
  defaultMs = DEFAULT_CLOSE_MS,
): Promise<{ reason: unknown } | undefined> {
  let late: { reason: unknown } | undefined
  const expire = (reason: unknown) => {
    late = { reason }
    giveUp(reason)
  }
  const stopWatching = watchDeadline(deadline, address, 'close', expire, defaultMs)
  await closing
  stopWatching()
  return late
}
