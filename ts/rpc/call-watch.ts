// Watches the deadlines and signals of a client's calls. A timer and a listener cost more than all the rest of a small call, and most
// calls of a busy client are over within a moment. So those calls get theirs only once they have lasted for a whole tick.
import type { Clock } from '../common/clock'
import { Queue } from '../common/queue'
import { watchSignal } from '../common/signals'
import type { ClientCall } from './client-call'

const TICK_MS = 1
/** Two ticks may take this long. */
const SHORTEST_DEFERRED_TIMEOUT_MS = 20

export class CallWatch {
  readonly #clock: Clock
  readonly #expire: (call: ClientCall) => void
  /** The unwatched calls that have started since the last tick, and those that started in the tick before. */
  #young = new Queue<ClientCall>()
  #older = new Queue<ClientCall>()
  #isTicking = false

  constructor(clock: Clock, expire: (call: ClientCall) => void) {
    this.#clock = clock
    this.#expire = expire
  }

  /** Watches the call from now until its `stopWatching`. */
  watch(call: ClientCall): void {
    const { signals = [], expiresAt } = call
    const expire = () => this.#expire(call)
    const cancelTimer = expiresAt === Infinity ? undefined : this.#clock.after(expiresAt - this.#clock.now(), expire)
    const stopListening = signals.map((signal) => watchSignal(signal, () => call.abort(signal.reason)))
    call.stopWatching()
    call.isWatched = true
    call.stopWatching = () => {
      cancelTimer?.()
      for (const stop of stopListening) stop()
    }
  }

  /** As `watch`, for a call that has wholly left. Its signal is looked at in each tick, and when its last frame comes. */
  watchSoon(call: ClientCall): void {
    if ((call.timeoutMs ?? Infinity) < SHORTEST_DEFERRED_TIMEOUT_MS) {
      this.watch(call)
      return
    }
    const queue = this.#young
    const entry = queue.push(call)
    call.stopWatching = () => queue.remove(entry)
    this.#keepTicking()
  }

  #keepTicking(): void {
    if (!this.#isTicking) this.#clock.after(TICK_MS, this.#tick)
    this.#isTicking = true
  }

  readonly #tick = (): void => {
    const [due, young] = [this.#older, this.#young]
    this.#isTicking = false
    for (const call of due.drain()) this.watch(call)
    this.#young = due
    this.#older = young
    for (const call of [...young.values()]) call.heedSignal()
    if (young.size > 0) this.#keepTicking()
  }
}
