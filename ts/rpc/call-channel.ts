import { Body } from '../channels/body'
import type { Link } from '../channels/link'
import type { Multiplexer } from '../channels/multiplexer'
import { type Account, NO_TICKET } from '../channels/outbox'
import { u32 } from '../channels/wire'
import type { Address } from '../common/types'
import { CallKind, checkSize } from './wire'

/** The channel of one call, at either end. */
export class CallChannel {
  readonly id: number
  /** The lane of the call that has it. */
  lane = 0
  /** At a client, the size of that call's request. */
  requestBytes = 0
  readonly #multiplexer: Multiplexer
  readonly #account: Account | undefined
  #callTicket = NO_TICKET

  constructor(multiplexer: Multiplexer, id: number, account?: Account) {
    this.#multiplexer = multiplexer
    this.id = id
    this.#account = account
  }

  get link(): Link {
    return this.#multiplexer.link
  }

  get remoteAddress(): Address {
    return this.#multiplexer.link.remoteAddress
  }

  send(kind: CallKind, argument = 0, body?: Body): void {
    this.#multiplexer.outbox.send(kind, argument, this.id, body, this.#account)
  }

  sendCall(methodId: number, request: Body): void {
    const { outbox } = this.#multiplexer
    this.#callTicket = outbox.send(CallKind.Call, methodId, this.id, request)
    if (this.#callTicket !== NO_TICKET) outbox.keep(this.#callTicket, request)
  }

  get hasCallLeftAtOnce(): boolean {
    return this.#callTicket === NO_TICKET
  }

  /** Throws if the peer would not accept the value. */
  checkValue(name: 'reply' | 'item', { length }: Body): void {
    const tooLarge = checkSize(this.remoteAddress, name, length, this.#multiplexer.peerMaxBytes)
    if (tooLarge) throw tooLarge
  }

  sendCost(kind: CallKind.Credit | CallKind.Need, cost: number): void {
    this.send(kind, 0, new Body([u32(cost)]))
  }

  unshared(frame: Buffer): Buffer {
    return this.#multiplexer.unshared(frame)
  }

  /** The body of its CALL, if that has not wholly left. */
  get unsentCall(): Body | undefined {
    return this.#multiplexer.outbox.unsent(this.#callTicket)
  }

  /** Withdraws the frames that have not wholly left. Returns whether its CALL was among those. */
  withdraw(): boolean {
    const wasUnsent = this.unsentCall !== undefined
    return this.#multiplexer.outbox.withdraw(this.id) <= this.#callTicket && wasUnsent
  }
}
