// Follows the addresses of one host name.
import type { ManagerState } from '../api/manager-state'
import type { DialSettings } from '../binding'
import { nothing } from '../common/deadline'
import { after, type Cancel, now } from '../common/timers'
import type { Address } from '../common/types'

const INTERVAL_MS = 5000
/** Hundreds of peers can fail at once, and one lookup serves them all. */
const SHORTEST_INTERVAL_MS = 1000

export interface LookupHandler {
  handleHosts(hosts: string[]): void
  handleLookupError(error: Error): void
}

export class NameWatch {
  readonly #name: Address
  readonly #manager: ManagerState
  readonly #handler: LookupHandler
  readonly #stop = new AbortController()
  #beganAt = 0
  #intervalMs = INTERVAL_MS
  /** Undefined while a lookup is under way. */
  #cancelTimer: Cancel | undefined

  constructor(name: Address, manager: ManagerState, handler: LookupHandler) {
    this.#name = name
    this.#manager = manager
    this.#handler = handler
  }

  /** Call it once. `settings` say for how long the first lookup may try. */
  async lookUp(settings: DialSettings = {}): Promise<void> {
    const [{ host, port }, { signal }] = [this.#name, this.#stop]
    this.#beganAt = now()
    this.#intervalMs = INTERVAL_MS
    this.#cancelTimer = undefined
    const found = await this.#manager
      .run((core, task) => core.control.lookUp(task, host, port, settings), signal, false)
      .catch((error: Error) => error)
    if (signal.aborted) return
    this.#schedule()
    if (found instanceof Error) this.#handler.handleLookupError(found)
    else this.#handler.handleHosts(found.hosts ?? [])
  }

  /** Something has failed, so the name may have changed. */
  lookUpSoon(): void {
    if (this.#intervalMs === SHORTEST_INTERVAL_MS) return
    this.#intervalMs = SHORTEST_INTERVAL_MS
    if (this.#cancelTimer) this.#schedule()
  }

  #schedule(): void {
    this.#cancelTimer?.()
    const waitMs = Math.max(0, this.#beganAt + this.#intervalMs - now())
    this.#cancelTimer = this.#stop.signal.aborted ? nothing : after(waitMs, () => void this.lookUp(), false)
  }

  stop(): void {
    this.#cancelTimer?.()
    this.#stop.abort(null)
  }
}
